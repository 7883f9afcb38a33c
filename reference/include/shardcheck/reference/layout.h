#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace shardcheck {

/// The order of a tensor's axes: batch, sequence, heads, head_dim. `thd` packs all sequences on
/// one token axis; the others pad each sequence to a common length.
enum class Layout { bshd, sbhd, bhsd, thd };

enum class PaddingSide { right, left };

/// The valid (unpadded) tokens of Q, or of K and V. By default all tokens are valid, and a `thd`
/// tensor is one sequence. Set at most one of `lens` and `cu_seqlens`.
struct Lengths {
  /// The number of valid tokens in each sequence.
  std::vector<int64_t> lens;
  /// Cumulative sequence lengths, from 0: one more entry than there are sequences.
  std::vector<int64_t> cu_seqlens;
  /// `thd` with padding between sequences: each sequence's start offset, then the end offset.
  std::vector<int64_t> cu_seqlens_padded;
  /// An optional upper bound on the sequence lengths.
  std::optional<int64_t> max_seqlen;
  /// Applies to padded layouts only.
  PaddingSide padding = PaddingSide::right;
};

/// Tokens [start, start + length) of batch entry `batch`, in the view that `as_bshd` returns.
struct SequenceSpan {
  int64_t batch = 0;
  int64_t start = 0;
  int64_t length = 0;
};

/// Lengths resolved against a tensor's shape, in one form for padded and packed batches.
struct SequenceLayout {
  /// The sizes of the batch axis (1 for `thd`) and the sequence axis.
  int64_t batch = 0;
  int64_t seq_len = 0;
  std::vector<SequenceSpan> spans;
};

/// Resolves `lengths` for a tensor with `batch` entries of `seq_len` tokens. Throws
/// std::invalid_argument, naming `argument`, if they are inconsistent with that shape.
SequenceLayout resolve_lengths(Layout layout, const Lengths& lengths, int64_t batch,
                               int64_t seq_len, std::string_view argument);

/// Return the index of an axis in `layout`. The batch axis of `thd` is -1, since it has none.
int64_t get_batch_axis(Layout layout);
int64_t get_sequence_axis(Layout layout);
int64_t get_head_axis(Layout layout);

/// Returns the sizes of a tensor in `layout`.
std::vector<int64_t> make_shape(Layout layout, int64_t batch, int64_t seq_len, int64_t heads,
                                int64_t head_dim);

/// Returns a view of `x`, which is in `layout`, as [batch, seq_len, heads, head_dim]. The batch
/// size is 1 for `thd`.
at::Tensor as_bshd(const at::Tensor& x, Layout layout);

/// Returns a view in `layout` of `x`, which is [batch, seq_len, heads, head_dim].
at::Tensor from_bshd(const at::Tensor& x, Layout layout);

/// Returns the valid tokens of the padded batch `x` as `thd`. With `lengths.cu_seqlens_padded`, the
/// gaps between sequences are zero.
at::Tensor pack(const at::Tensor& x, Layout layout, const Lengths& lengths);

/// Returns the `thd` tensor `x` as a batch in `layout`, zero-padded on the side `lengths.padding`
/// to `lengths.max_seqlen` tokens, or by default to the longest sequence.
at::Tensor unpack(const at::Tensor& x, Layout layout, const Lengths& lengths);

}  // namespace shardcheck
