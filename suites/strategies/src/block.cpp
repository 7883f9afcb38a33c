#include <shardcheck/reference/dense_mask.h>
#include <shardcheck/strategies/block.h>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <vector>

namespace shardcheck::strategies {
namespace {

/// Queries per chunk: large enough for efficient matmuls, small enough to keep memory linear.
constexpr int64_t query_chunk_size = 512;

bool is_in_range(const KeyRange& range, int64_t index) {
  return range.begin <= index && index < range.end;
}

/// Orders shard padding after every token.
int64_t get_sort_key(int64_t index) {
  return index == padding_index ? std::numeric_limits<int64_t>::max() : index;
}

/// Classifies the mask of a block's non-padding queries from key ranges, without materializing it.
class MaskStructure {
 public:
  /// `problem` and `kv_indices` must outlive this object.
  MaskStructure(const Problem& problem, const IndexMap& q_indices, const IndexMap& kv_indices)
      : problem_(problem), kv_indices_(kv_indices), query_count_(std::ssize(q_indices)) {
    queries_.reserve(problem.get_shape().batch * query_count_);
    for (int64_t n = 0; n < std::ssize(problem.get_q_layout().spans); ++n) {
      const SequenceSpan& sequence = problem.get_q_layout().spans[n];
      const int64_t first_key = problem.get_kv_layout().spans[n].start;
      for (int64_t i = 0; i < query_count_; ++i) {
        if (is_in_range({sequence.start, sequence.start + sequence.length}, q_indices[i])) {
          const KeyRange range = problem.key_range(n, q_indices[i] - sequence.start);
          queries_.push_back({sequence.batch, i, {first_key + range.begin, first_key + range.end}});
        }
      }
    }
  }

  /// Returns the smallest range of local key indices that contains every attended key.
  KeyRange find_attended_range() const {
    KeyRange bounds = {std::numeric_limits<int64_t>::max(), 0};
    for (const Query& query : queries_) {
      if (query.key_range.begin < query.key_range.end) {
        bounds = {std::min(bounds.begin, query.key_range.begin),
                  std::max(bounds.end, query.key_range.end)};
      }
    }
    KeyRange attended = {0, std::ssize(kv_indices_)};
    while (attended.begin < attended.end && !is_in_range(bounds, kv_indices_[attended.end - 1])) {
      --attended.end;
    }
    while (attended.begin < attended.end && !is_in_range(bounds, kv_indices_[attended.begin])) {
      ++attended.begin;
    }
    return attended;
  }

  /// Returns whether every query attends to every key, with no score bias.
  bool is_unmasked() const {
    if (kv_indices_.empty()) {
      return true;
    }
    const auto extremes = std::ranges::minmax(kv_indices_);
    return !problem_.has_score_bias() && std::ranges::all_of(queries_, [&](const Query& query) {
      return is_in_range(query.key_range, extremes.min) &&
             is_in_range(query.key_range, extremes.max);
    });
  }

  /// Returns whether local query i attends to local keys 0 to i, with no score bias.
  bool is_causal() const {
    if (kv_indices_.empty() || problem_.has_score_bias() ||
        !std::ranges::is_sorted(kv_indices_, {}, get_sort_key)) {
      return false;
    }
    const int64_t last = std::ssize(kv_indices_) - 1;
    return std::ranges::all_of(queries_, [&](const Query& query) {
      const int64_t diagonal = std::min(query.local_index, last);
      return is_in_range(query.key_range, kv_indices_[0]) &&
             is_in_range(query.key_range, kv_indices_[diagonal]) &&
             (diagonal == last || !is_in_range(query.key_range, kv_indices_[diagonal + 1]));
    });
  }

  /// Returns a local query whose mask row is valid for all queries, as with a key padding mask.
  std::optional<int64_t> find_shared_mask_row() const {
    const AttentionOptions& options = problem_.get_options();
    if (options.attn_mask.defined() || options.bias.defined() || options.alibi_slopes.defined()) {
      return std::nullopt;
    }
    // The query must be non-padding in every batch entry that has queries in this block.
    int64_t batch_count = 0;
    std::vector<int64_t> valid_counts(query_count_);
    const Query* first = nullptr;
    for (const Query& query : queries_) {
      if (first == nullptr || first->batch != query.batch) {
        first = &query;
        ++batch_count;
      }
      if (query.key_range.begin != first->key_range.begin ||
          query.key_range.end != first->key_range.end) {
        return std::nullopt;
      }
      ++valid_counts[query.local_index];
    }
    const auto it = std::ranges::find(valid_counts, batch_count);
    return it == valid_counts.end() ? std::nullopt : std::optional(it - valid_counts.begin());
  }

 private:
  struct Query {
    int64_t batch = 0;
    int64_t local_index = 0;
    /// The global indices of the keys that this query may attend to.
    KeyRange key_range;
  };

  const Problem& problem_;
  const IndexMap& kv_indices_;
  int64_t query_count_;
  /// Sorted by `batch`.
  std::vector<Query> queries_;
};

MaskStructure analyze_mask(const AttentionBlock& block) {
  return {*block.problem, block.q_indices, block.kv_indices};
}

ScoreOptions make_unmasked_options(const AttentionBlock& block) {
  return {.scale = block.problem->get_scale(), .softcap = block.problem->get_options().softcap};
}

bool needs_chunking(const AttentionBlock& block) {
  if (block.q.size(sequence_axis) <= query_chunk_size) {
    return false;
  }
  const MaskStructure structure = analyze_mask(block);
  const bool needs_matrix =
      !structure.is_unmasked() && !structure.is_causal() && !structure.find_shared_mask_row();
  return needs_matrix || !can_use_fused_kernel(block, make_unmasked_options(block));
}

/// A range of a block's queries, with the range of keys that they attend to.
struct QueryChunk {
  KeyRange q_range;
  KeyRange kv_range;
  AttentionBlock block;
};

at::Tensor slice_tokens(const at::Tensor& x, const KeyRange& range) {
  return x.slice(sequence_axis, range.begin, range.end);
}

IndexMap slice_tokens(const IndexMap& map, const KeyRange& range) {
  return {map.begin() + range.begin, map.begin() + range.end};
}

QueryChunk make_query_chunk(const AttentionBlock& block, int64_t begin) {
  const KeyRange q_range = {begin, std::min(begin + query_chunk_size, block.q.size(sequence_axis))};
  const IndexMap q_indices = slice_tokens(block.q_indices, q_range);
  const KeyRange kv_range =
      MaskStructure(*block.problem, q_indices, block.kv_indices).find_attended_range();
  const Qkv tensors = {slice_tokens(block.q, q_range), slice_tokens(block.k, kv_range),
                       slice_tokens(block.v, kv_range)};
  return {q_range, kv_range,
          AttentionBlock{tensors, block.problem, q_indices,
                         slice_tokens(block.kv_indices, kv_range), block.first_head}};
}

Partial compute_chunked_forward(const AttentionBlock& block) {
  std::vector<at::Tensor> outs;
  std::vector<at::Tensor> lses;
  for (int64_t begin = 0; begin < block.q.size(sequence_axis); begin += query_chunk_size) {
    const QueryChunk chunk = make_query_chunk(block, begin);
    const Partial result = compute_attention_forward(chunk.block, make_score_options(chunk.block));
    outs.push_back(result.out);
    lses.push_back(result.lse);
  }
  return {at::cat(outs, sequence_axis), at::cat(lses, sequence_axis)};
}

Qkv compute_chunked_backward(const AttentionBlock& block, const Partial& merged,
                             const at::Tensor& dout) {
  const Qkv sums = make_zero_gradients(block);
  for (int64_t begin = 0; begin < block.q.size(sequence_axis); begin += query_chunk_size) {
    const auto [q_range, kv_range, sub_block] = make_query_chunk(block, begin);
    const Qkv grads = compute_attention_backward(
        sub_block, make_score_options(sub_block),
        {slice_tokens(merged.out, q_range), slice_tokens(merged.lse, q_range)},
        slice_tokens(dout, q_range));
    slice_tokens(sums.q, q_range).copy_(grads.q);
    slice_tokens(sums.k, kv_range).add_(grads.k);
    slice_tokens(sums.v, kv_range).add_(grads.v);
  }
  return sums;
}

/// A sink is an extra key with a fixed score and a zero value. It affects dQ, dK and dV only
/// through `out` and `lse`, so the backward pass needs no sink term.
Partial add_sinks(const AttentionBlock& block, const Partial& result) {
  const at::Tensor& sinks = block.problem->get_options().sinks;
  if (!sinks.defined() || !block.has_sinks) {
    return result;
  }
  const at::Tensor local_sinks = sinks.narrow(0, block.first_head, block.q.size(head_axis));
  return merge_partials(
      result, {result.out.new_zeros({}), local_sinks.to(result.lse.options()).unsqueeze(-1)});
}

}  // namespace

bool is_fully_masked(const AttentionBlock& block) {
  const KeyRange kv_range = analyze_mask(block).find_attended_range();
  return kv_range.begin == kv_range.end;
}

ScoreOptions make_score_options(const AttentionBlock& block) {
  ScoreOptions options = make_unmasked_options(block);
  const MaskStructure structure = analyze_mask(block);
  if (block.q.numel() == 0 || structure.is_unmasked()) {
    return options;
  }
  if (structure.is_causal()) {
    options.causal = true;
    return options;
  }
  const std::optional<int64_t> shared_row = structure.find_shared_mask_row();
  const at::Tensor q_indices = shared_row ? to_index_tensor({block.q_indices[*shared_row]})
                                          : to_index_tensor(block.q_indices);
  at::Tensor mask = additive_mask(*block.problem, q_indices, to_index_tensor(block.kv_indices));
  if (mask.size(head_axis) > 1) {
    mask = mask.narrow(head_axis, block.first_head, block.q.size(head_axis));
  }
  options.mask = mask.to(block.q.device(), get_accumulation_dtype(block.q)).contiguous();
  return options;
}

Partial compute_block_forward(const AttentionBlock& block) {
  const at::NoGradGuard no_grad;
  return add_sinks(block, needs_chunking(block)
                              ? compute_chunked_forward(block)
                              : compute_attention_forward(block, make_score_options(block)));
}

Qkv compute_block_backward(const AttentionBlock& block, const Partial& merged,
                           const at::Tensor& dout) {
  const at::NoGradGuard no_grad;
  return needs_chunking(block)
             ? compute_chunked_backward(block, merged, dout)
             : compute_attention_backward(block, make_score_options(block), merged, dout);
}

}  // namespace shardcheck::strategies
