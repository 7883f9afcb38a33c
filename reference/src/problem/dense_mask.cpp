#include <shardcheck/reference/dense_mask.h>

#include "tensor/strided_view.h"
#include "tensor/token_index.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <vector>

namespace shardcheck {
namespace {

using detail::masked_score;
using detail::TokenIndex;

std::vector<int64_t> select_tokens(const at::Tensor& index, int64_t seq_len,
                                   std::string_view argument) {
  return index.defined() ? detail::read_index(index, -1, seq_len, argument)
                         : std::views::iota(int64_t{0}, seq_len) | std::ranges::to<std::vector>();
}

bool has_head_axis(const at::Tensor& x) {
  return x.defined() && x.dim() >= 3 && x.size(-3) > 1;
}

/// The columns from `column` on, which contain the consecutive `keys` of one sequence.
struct KeyRun {
  int64_t column = 0;
  int64_t sequence = 0;
  KeyRange keys;
};

std::vector<KeyRun> find_key_runs(const SequenceLayout& kv, int64_t batch,
                                  std::span<const int64_t> columns) {
  std::vector<KeyRun> runs;
  TokenIndex previous;
  for (int64_t column = 0; column < std::ssize(columns); ++column) {
    const TokenIndex key = detail::find_token(kv, batch, columns[column]);
    if (key && key.sequence == previous.sequence && key.index == previous.index + 1) {
      ++runs.back().keys.end;
    } else if (key) {
      runs.push_back({column, key.sequence, {key.index, key.index + 1}});
    }
    previous = key;
  }
  return runs;
}

void fill_additive_row(const Problem& problem, TokenIndex query, int64_t head,
                       std::span<const KeyRun> runs, std::span<double> row) {
  std::ranges::fill(row, masked_score);
  const KeyRange range = query ? problem.key_range(query.sequence, query.index) : KeyRange{};
  for (const KeyRun& run : runs) {
    const int64_t begin = std::max(range.begin, run.keys.begin);
    const int64_t end = std::min(range.end, run.keys.end);
    if (run.sequence == query.sequence && begin < end) {
      const auto run_scores = row.subspan(run.column + begin - run.keys.begin, end - begin);
      std::ranges::fill(run_scores, 0.0);
      problem.add_score_bias(query.sequence, head, query.index, begin, run_scores);
    }
  }
}

/// Returns the additive mask with `convert` applied to every element.
template <typename Convert>
at::Tensor make_dense_mask(const Problem& problem, const at::Tensor& q_index,
                           const at::Tensor& kv_index, bool per_head, Convert convert) {
  using T = decltype(convert(0.0));
  const AttentionOptions& options = problem.get_options();
  const AttentionShape& shape = problem.get_shape();
  const std::vector<int64_t> rows = select_tokens(q_index, shape.q_rows, "q_index");
  const std::vector<int64_t> columns = select_tokens(kv_index, shape.kv_rows, "kv_index");
  per_head |= has_head_axis(options.attn_mask) || has_head_axis(options.bias);
  const int64_t heads = per_head ? shape.heads : 1;

  at::Tensor mask =
      detail::allocate_uninitialized({shape.batch, heads, std::ssize(rows), std::ssize(columns)},
                                     c10::CppTypeToScalarType<T>::value);
  T* dst = mask.mutable_data_ptr<T>();
  std::vector<double> terms(columns.size());
  for (int64_t batch = 0; batch < shape.batch; ++batch) {
    const std::vector<KeyRun> runs = find_key_runs(problem.get_kv_layout(), batch, columns);
    for (int64_t head = 0; head < heads; ++head) {
      for (const int64_t row : rows) {
        fill_additive_row(problem, detail::find_token(problem.get_q_layout(), batch, row), head,
                          runs, terms);
        dst = std::ranges::transform(terms, dst, convert).out;
      }
    }
  }
  return mask;
}

}  // namespace

at::Tensor boolean_mask(const Problem& problem, const at::Tensor& q_index,
                        const at::Tensor& kv_index) {
  return make_dense_mask(problem, q_index, kv_index, false,
                         [](double term) { return term != masked_score; });
}

at::Tensor additive_mask(const Problem& problem, const at::Tensor& q_index,
                         const at::Tensor& kv_index) {
  return make_dense_mask(problem, q_index, kv_index, problem.get_options().alibi_slopes.defined(),
                         [](double term) { return term; });
}

}  // namespace shardcheck
