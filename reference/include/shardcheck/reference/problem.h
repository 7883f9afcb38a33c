#pragma once

#include <shardcheck/reference/layout.h>
#include <shardcheck/reference/mask.h>
#include <shardcheck/reference/rope.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace shardcheck {

namespace detail {
struct ScoreBias;
}

/// All arguments of an attention call except Q, K and V. A score is
///
///     softcap * tanh(scale * q.k / softcap) + bias - alibi_slope * |i + Sk - Sq - j|
///
/// The tensors are indexed along the sequence axis, padding included; `thd` has batch size 1.
struct AttentionOptions {
  Layout layout = Layout::bshd;
  Lengths q;
  /// Defaults to `q` if kv_rows == q_rows.
  std::optional<Lengths> kv;
  /// Defaults to 1 / sqrt(head_dim).
  std::optional<double> scale;
  std::optional<double> softcap;
  Mask mask;
  /// bool [batch or 1, kv_rows], false where a key is masked.
  at::Tensor key_mask;
  /// bool, broadcasts to [batch, heads, q_rows, kv_rows], false where masked.
  at::Tensor attn_mask;
  /// Floating-point, broadcasts to [batch, heads, q_rows, kv_rows]; -inf masks a key.
  at::Tensor bias;
  /// [heads] or [sequences, heads].
  at::Tensor alibi_slopes;
  /// [heads]: an extra score, with no value vector, in every query's softmax and LSE.
  at::Tensor sinks;
  std::optional<Rope> rope;
  /// int64 [batch or 1, seq_len, axes]: replaces the default RoPE positions, before `rope.offset`.
  at::Tensor q_positions;
  at::Tensor kv_positions;
};

/// The sizes of Q, K and V. `q_rows` and `kv_rows` are the sizes of the sequence axis, padding
/// included. `batch` is 1 for `thd`.
struct AttentionShape {
  int64_t batch = 1;
  int64_t q_rows = 0;
  int64_t kv_rows = 0;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t head_dim = 1;
  int64_t v_head_dim = 1;
};

/// Returns the sizes of tensors in `layout`. Throws std::invalid_argument if they are inconsistent.
AttentionShape attention_shape(Layout layout, const at::Tensor& q, const at::Tensor& k,
                               const at::Tensor& v);

/// Keys [begin, end) of a sequence, counted from its first token. Empty ranges have begin == end.
struct KeyRange {
  int64_t begin = 0;
  int64_t end = 0;
};

/// Options validated and resolved against a shape: the single description of masks and scores for
/// the naive implementation, the kernel, the error bound and the dense masks.
///
/// `sequence` indexes `get_q_layout().spans`, and `query` counts from that sequence's first token.
class Problem {
 public:
  /// Throws std::invalid_argument, with the argument, its constraint and its value.
  Problem(const AttentionShape& shape, AttentionOptions options);

  const AttentionShape& get_shape() const { return shape_; }
  const AttentionOptions& get_options() const { return options_; }
  const SequenceLayout& get_q_layout() const { return q_; }
  const SequenceLayout& get_kv_layout() const { return kv_; }
  double get_scale() const { return scale_; }

  /// Returns a range outside of which every key is masked for `query`.
  KeyRange key_range(int64_t sequence, int64_t query) const;

  /// Returns whether there are masked keys, a dense mask, a bias or ALiBi for `add_score_bias`.
  bool has_score_bias() const { return score_bias_ != nullptr; }

  /// Returns whether the score bias may differ between the queries of one head and sequence.
  bool has_per_query_score_bias() const;

  /// Adds bias and ALiBi to `scores`, and sets masked keys' scores to -inf. scores[n] belongs to
  /// key `first_key + n`, which must be inside `key_range`.
  void add_score_bias(int64_t sequence, int64_t head, int64_t query, int64_t first_key,
                      std::span<double> scores) const;

  /// Return the RoPE positions, offset included: int64 [batch, seq_len, axes], 0 on padding.
  /// Without RoPE, a position is the token's index in its sequence.
  at::Tensor compute_q_positions() const;
  at::Tensor compute_kv_positions() const;

 private:
  void initialize_score_bias();

  AttentionShape shape_;
  AttentionOptions options_;
  SequenceLayout q_;
  SequenceLayout kv_;
  double scale_ = 1;
  /// Cumulative sums of `mask.documents`.
  std::vector<int64_t> document_ends_;
  /// Null unless `has_score_bias()`.
  std::shared_ptr<const detail::ScoreBias> score_bias_;
};

}  // namespace shardcheck
