#include <shardcheck/reference/problem.h>

#include "common/check_argument.h"
#include "problem/validate.h"
#include "tensor/strided_view.h"
#include "tensor/token_index.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace shardcheck {
namespace {

using detail::get_diagonal_offset;

constexpr int64_t unlimited = std::numeric_limits<int64_t>::max();

/// Returns the document that contains `position`, or an empty range if `position` is negative.
KeyRange find_document(const std::vector<int64_t>& ends, int64_t position) {
  if (position < 0) {
    return {};
  }
  const auto end = std::ranges::upper_bound(ends, position);
  return {end == ends.begin() ? 0 : *(end - 1), end == ends.end() ? unlimited : *end};
}

KeyRange find_chunk(int64_t chunk, int64_t position) {
  return position < 0 ? KeyRange{}
                      : KeyRange{position / chunk * chunk, (position / chunk + 1) * chunk};
}

/// Returns the positions of Q's tokens if `for_queries`, otherwise of K's.
at::Tensor compute_positions(const Problem& problem, bool for_queries) {
  const AttentionOptions& options = problem.get_options();
  const std::optional<Rope>& rope = options.rope;
  const SequenceLayout& sequences = for_queries ? problem.get_q_layout() : problem.get_kv_layout();
  const detail::StridedView input_positions =
      detail::make_strided_view(for_queries ? options.q_positions : options.kv_positions);
  const int64_t axis_count = rope ? detail::get_position_axis_count(*rope) : 1;
  const int64_t offset = rope ? rope->offset : 0;
  const bool is_continuous = rope && !rope->restart && options.layout == Layout::thd;

  at::Tensor result =
      detail::allocate_zeros({sequences.batch, sequences.seq_len, axis_count}, at::kLong);
  auto* data = result.mutable_data_ptr<int64_t>();
  int64_t preceding_key_count = 0;
  for (size_t n = 0; n < sequences.spans.size(); ++n) {
    const auto [batch, start, length] = sequences.spans[n];
    const SequenceSpan& keys = problem.get_kv_layout().spans[n];
    const int64_t first_position =
        preceding_key_count +
        (rope ? get_diagonal_offset(options.mask, sequences.spans[n], keys) : 0);
    for (int64_t token = 0; token < length; ++token) {
      for (int64_t axis = 0; axis < axis_count; ++axis) {
        data[(batch * sequences.seq_len + start + token) * axis_count + axis] =
            offset + (input_positions ? *input_positions.at<int64_t>(0, batch, start + token, axis)
                                      : first_position + token);
      }
    }
    preceding_key_count += is_continuous ? keys.length : 0;
  }
  return result;
}

}  // namespace

AttentionShape attention_shape(Layout layout, const at::Tensor& q, const at::Tensor& k,
                               const at::Tensor& v) {
  const auto [batch, q_rows, heads, head_dim] = detail::get_bshd_sizes(q, layout, "q");
  const auto [k_batch, kv_rows, kv_heads, k_head_dim] = detail::get_bshd_sizes(k, layout, "k");
  const auto [v_batch, v_rows, v_heads, v_head_dim] = detail::get_bshd_sizes(v, layout, "v");
  detail::check_argument(k_batch == batch && k_head_dim == head_dim,
                         "k must have the batch size and head_dim of q {}, got shape {}", q.sizes(),
                         k.sizes());
  detail::check_argument(v_batch == batch && v_rows == kv_rows && v_heads == kv_heads,
                         "v must have the shape of k {} except for head_dim, got shape {}",
                         k.sizes(), v.sizes());
  return {batch, q_rows, kv_rows, heads, kv_heads, head_dim, v_head_dim};
}

Problem::Problem(const AttentionShape& shape, AttentionOptions options)
    : shape_(shape), options_(std::move(options)) {
  detail::check_shape(shape_);
  q_ = resolve_lengths(options_.layout, options_.q, shape_.batch, shape_.q_rows, "q");
  const bool uses_q_lengths = !options_.kv && shape_.kv_rows == shape_.q_rows;
  kv_ = uses_q_lengths ? q_
                       : resolve_lengths(options_.layout, options_.kv.value_or(Lengths{}),
                                         shape_.batch, shape_.kv_rows, "kv");
  detail::check_options(shape_, options_, q_, kv_);

  scale_ = options_.scale.value_or(1 / std::sqrt(static_cast<double>(shape_.head_dim)));
  document_ends_ = options_.mask.documents;
  std::partial_sum(document_ends_.begin(), document_ends_.end(), document_ends_.begin());
  initialize_score_bias();
}

KeyRange Problem::key_range(int64_t sequence, int64_t query) const {
  const Mask& mask = options_.mask;
  const int64_t key_count = kv_.spans[sequence].length;
  const int64_t position =
      query + get_diagonal_offset(mask, q_.spans[sequence], kv_.spans[sequence]);

  KeyRange range{0, key_count};
  const auto intersect_range = [&](KeyRange allowed) {
    range = {std::max(range.begin, allowed.begin), std::min(range.end, allowed.end)};
  };
  if (mask.causal) {
    intersect_range({0, std::max(position + 1, mask.prefix)});
  }
  // Comparing before adding prevents overflow for a large window.
  if (const int64_t left = mask.window[0]; left >= 0 && left < position) {
    intersect_range({position - left, key_count});
  }
  if (const int64_t right = mask.window[1]; right >= 0 && right < key_count - position) {
    intersect_range({0, position + right + 1});
  }
  if (mask.chunk > 0) {
    intersect_range(find_chunk(mask.chunk, position));
  }
  if (!document_ends_.empty()) {
    intersect_range(find_document(document_ends_, position));
  }
  return range.begin < range.end ? range : KeyRange{};
}

at::Tensor Problem::compute_q_positions() const {
  return compute_positions(*this, true);
}

at::Tensor Problem::compute_kv_positions() const {
  return compute_positions(*this, false);
}

}  // namespace shardcheck
