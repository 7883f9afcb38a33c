// Distributes an attention call over threads. Results are bitwise independent of the distribution.

#include <shardcheck/reference/attention.h>

#include "common/thread_pool.h"
#include "cpu/query_block.h"
#include "tensor/token_index.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <vector>

namespace shardcheck::cpu {
namespace {

using detail::parallel_for;

thread_local ScratchBuffer task_buffer;

/// Estimates the multiply-adds for `query_count` queries of one head, each with `key_count` keys.
double estimate_work(const KernelContext& context, int64_t query_count, int64_t key_count) {
  constexpr int64_t exp_cost = 20;
  const int64_t score_cost = context.get_head_dim() + context.get_v_head_dim() + exp_cost;
  return static_cast<double>(simd::round_up_to_simd_width(query_count)) *
         static_cast<double>(key_count + simd::panel_width) *
         static_cast<double>(score_cost * (context.inputs.dout ? 3 : 1));
}

double estimate_task_work(const KernelContext& context, int64_t sequence) {
  const int64_t query_count = context.problem.get_q_layout().spans[sequence].length;
  const auto count_query_keys = [&](int64_t query) {
    return query_count == 0 ? 0 : count_keys(context.problem.key_range(sequence, query));
  };
  const int64_t key_count =
      (count_query_keys(query_count / 4) + count_query_keys(query_count * 3 / 4)) / 2;
  return estimate_work(context, query_count, key_count) *
         static_cast<double>(context.get_group_size());
}

int64_t count_blocks(const KernelContext& context, int64_t sequence) {
  return simd::ceil_div(context.problem.get_q_layout().spans[sequence].length, queries_per_block) *
         context.get_group_size();
}

/// Blocks run from the last queries to the first. Under a causal mask the longest then start first,
/// and under a sliding window a block starts on keys that the previous blocks do not access.
QuerySelection get_block_queries(const KernelContext& context, const KvHeadTask& task,
                                 int64_t index) {
  const SequenceSpan& sequence = context.problem.get_q_layout().spans[task.sequence];
  const int64_t reverse_index = count_blocks(context, task.sequence) - 1 - index;
  const int64_t head = task.kv_head * context.get_group_size() + index % context.get_group_size();
  const simd::RowSelection rows{sequence.batch, head, sequence.length, sequence.start};
  return QuerySelection{task.sequence, rows, rows}.slice(
      reverse_index / context.get_group_size() * queries_per_block, queries_per_block);
}

AccumulationOrder make_accumulation_order(const KernelContext& context, const KvHeadTask& task,
                                          int64_t index, std::span<BlockProgress> progress,
                                          int64_t thread_count) {
  if (progress.empty()) {
    return {};
  }
  if (index == 0) {
    return {progress.data(), nullptr, {}, thread_count};
  }
  const QuerySelection previous = get_block_queries(context, task, index - 1);
  KeyRange keys;
  for (int64_t n = 0; n < previous.input_rows.count; ++n) {
    keys = merge_ranges(keys, previous.get_key_range(context.problem, n));
  }
  return {&progress[index], &progress[index - 1], keys, thread_count};
}

void run_block(const KernelContext& context, const KvHeadTask& task, const QuerySelection& queries,
               const AccumulationOrder& order) {
  QueryBlock block(context, task, queries);
  block.run_forward();
  if (context.inputs.dout) {
    block.run_backward(order);
  }
}

void run_task(const KernelContext& context, KvHeadTask task, int64_t thread_count) {
  const int64_t key_count = context.problem.get_kv_layout().spans[task.sequence].length;
  const int64_t block_count = count_blocks(context, task.sequence);
  const bool backward = static_cast<bool>(context.inputs.dout);
  // Keys that are read only once are loaded tile by tile, directly into the cache.
  const bool should_preload = backward || block_count > 1;
  const int64_t row_count = should_preload ? key_count : 0;
  const auto for_each_chunk = [&](c10::function_ref<void(KeyRange)> f) {
    constexpr int64_t chunk_size = 256;
    parallel_for(simd::ceil_div(row_count, chunk_size), thread_count, [&](int64_t n) {
      f({n * chunk_size, std::min((n + 1) * chunk_size, row_count)});
    });
  };

  ScratchArena scratch(task_buffer, KvRows::get_stride(context) * row_count * (backward ? 2 : 1));
  task.preloaded = should_preload ? KvRows::allocate_rows(context, row_count, scratch) : KvRows{};
  task.gradients = backward ? KvRows::allocate_rows(context, row_count, scratch) : KvRows{};
  for_each_chunk([&](KeyRange chunk) {
    load_keys(context, task, chunk, task.preloaded.slice_rows(chunk.begin));
    if (backward) {
      std::ranges::fill(task.gradients.get_memory(chunk), 0.0);
    }
  });
  std::vector<BlockProgress> progress(backward && thread_count > 1 ? block_count : 0);
  parallel_for(block_count, thread_count, [&](int64_t index) {
    run_block(context, task, get_block_queries(context, task, index),
              make_accumulation_order(context, task, index, progress, thread_count));
  });
  if (backward) {
    for_each_chunk([&](KeyRange chunk) { store_key_gradients(context, task, chunk); });
  }
}

/// Returns whether a task's blocks should be distributed over all threads. A single-threaded task
/// never waits, so it is preferred if there are enough similar tasks to balance the load.
bool should_split_task(double work_fraction, int64_t block_count, int64_t thread_count) {
  const double min_balanced_count = 4.0 * static_cast<double>(thread_count);
  return work_fraction * min_balanced_count > 1 &&
         (block_count >= min_balanced_count || work_fraction * block_count > 1);
}

/// The selected rows of one sequence: `src` indexes Q, and `dst` the outputs.
struct SelectedRows {
  std::vector<int64_t> src;
  std::vector<int64_t> dst;
};

/// Sorts each sequence's rows, so that the queries of a panel are close and share keys.
std::map<int64_t, SelectedRows> group_by_sequence(const SequenceLayout& q,
                                                  std::span<const int64_t> rows) {
  auto order = std::views::iota(int64_t{0}, std::ssize(rows)) | std::ranges::to<std::vector>();
  std::ranges::stable_sort(order, {}, [&](int64_t n) { return rows[n]; });
  std::map<int64_t, SelectedRows> rows_by_sequence;
  for (int64_t batch = 0; batch < q.batch; ++batch) {
    for (const int64_t n : order) {
      if (const detail::TokenIndex token = detail::find_token(q, batch, rows[n])) {
        rows_by_sequence[token.sequence].src.push_back(rows[n]);
        rows_by_sequence[token.sequence].dst.push_back(n);
      }
    }
  }
  return rows_by_sequence;
}

void attend_all_rows(const KernelContext& context) {
  const int64_t kv_heads = context.problem.get_shape().kv_heads;
  std::vector<double> work(context.problem.get_q_layout().spans.size());
  for (int64_t sequence = 0; sequence < std::ssize(work); ++sequence) {
    work[sequence] = estimate_task_work(context, sequence);
  }
  const double total_work = std::reduce(work.begin(), work.end()) * static_cast<double>(kv_heads);
  const int64_t thread_count = detail::choose_thread_count(total_work);

  std::vector<int64_t> unsplit_sequences;
  for (int64_t sequence = 0; sequence < std::ssize(work); ++sequence) {
    // Tasks may share elements of dbias, and must then accumulate into them sequentially.
    if (thread_count == 1 || context.outputs.dbias ||
        should_split_task(work[sequence] / total_work, count_blocks(context, sequence),
                          thread_count)) {
      for (int64_t kv_head = 0; kv_head < kv_heads; ++kv_head) {
        run_task(context, {sequence, kv_head}, detail::choose_thread_count(work[sequence]));
      }
    } else {
      unsplit_sequences.push_back(sequence);
    }
  }
  std::ranges::stable_sort(unsplit_sequences, std::greater{},
                           [&](int64_t sequence) { return work[sequence]; });
  parallel_for(std::ssize(unsplit_sequences) * kv_heads, thread_count, [&](int64_t n) {
    run_task(context, {unsplit_sequences[n / kv_heads], n % kv_heads}, 1);
  });
}

/// Computes output row n from row rows[n] of Q.
void attend_selected_rows(const KernelContext& context, std::span<const int64_t> rows) {
  // Less than `queries_per_block`, so that a few hundred rows occupy several threads.
  constexpr int64_t rows_per_block = 2 * simd::panel_width;
  const auto rows_by_sequence = group_by_sequence(context.problem.get_q_layout(), rows);
  std::vector<QuerySelection> blocks;
  double work = 0;
  for (const auto& [sequence, selected] : rows_by_sequence) {
    const int64_t batch = context.problem.get_q_layout().spans[sequence].batch;
    const int64_t count = std::ssize(selected.src);
    for (int64_t head = 0; head < context.problem.get_shape().heads; ++head) {
      const QuerySelection head_queries{sequence,
                                        {batch, head, count, 0, selected.src.data()},
                                        {batch, head, count, 0, selected.dst.data()}};
      for (int64_t first = 0; first < count; first += rows_per_block) {
        blocks.push_back(head_queries.slice(first, rows_per_block));
      }
      work += estimate_work(context, count, context.problem.get_kv_layout().spans[sequence].length);
    }
  }
  parallel_for(std::ssize(blocks), detail::choose_thread_count(work), [&](int64_t n) {
    const QuerySelection& queries = blocks[blocks.size() - 1 - n];
    run_block(context, {queries.sequence, queries.input_rows.head / context.get_group_size()},
              queries, {});
  });
}

/// Sums the queries' terms of dsinks in a fixed order. The gradients of a query's scores and sink
/// sum to zero, so these terms also give the gradient of a bias that is broadcast over the keys.
void sum_sink_gradients(const KernelContext& context) {
  const AttentionShape& shape = context.problem.get_shape();
  const detail::OutputViews& outputs = context.outputs;
  const bool is_bias_key_invariant = outputs.dbias && outputs.dbias.sizes[3] == 1;
  for (int64_t batch = 0; batch < shape.batch; ++batch) {
    for (int64_t head = 0; head < shape.heads; ++head) {
      for (int64_t token = 0; token < shape.q_rows; ++token) {
        const double term = *context.sink_gradients.at<double>(0, batch, head, token);
        *outputs.dsinks.at<double>(0, 0, 0, head) += term;
        if (is_bias_key_invariant) {
          *outputs.dbias.at<double>(batch, head, token) -= term;
        }
      }
    }
  }
}

}  // namespace
}  // namespace shardcheck::cpu

namespace shardcheck {

AttentionResult attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                          const AttentionOptions& options, const at::Tensor& dout) {
  return attention(Problem(attention_shape(options.layout, q, k, v), options), q, k, v, dout);
}

AttentionResult attention(const Problem& problem, const at::Tensor& q, const at::Tensor& k,
                          const at::Tensor& v, const at::Tensor& dout) {
  cpu::KernelContext context{problem, detail::read_inputs(problem, q, k, v, dout),
                             detail::allocate_outputs(problem, dout.defined())};
  if (context.outputs.dsinks) {
    context.sink_gradients =
        detail::make_strided_view(detail::allocate_zeros(context.outputs.lse.tensor.sizes()));
  }
  cpu::attend_all_rows(context);
  if (context.outputs.dsinks) {
    cpu::sum_sink_gradients(context);
  }
  return context.outputs.to_result();
}

AttentionResult attention_rows(const Problem& problem, const at::Tensor& rows, const at::Tensor& q,
                               const at::Tensor& k, const at::Tensor& v, const at::Tensor& dout) {
  const auto selected_rows = detail::read_index(rows, 0, problem.get_shape().q_rows, "rows");
  cpu::KernelContext context{problem, detail::read_inputs(problem, q, k, v, dout),
                             detail::allocate_query_outputs(problem, std::ssize(selected_rows),
                                                            dout.defined(), /*zero_fill=*/true)};
  cpu::attend_selected_rows(context, selected_rows);
  return context.outputs.to_result();
}

}  // namespace shardcheck
