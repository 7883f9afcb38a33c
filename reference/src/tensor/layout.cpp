#include <shardcheck/reference/layout.h>

#include "common/check_argument.h"

#include <algorithm>
#include <format>

namespace shardcheck {
namespace {

using detail::check_argument;

void check_offsets(const std::vector<int64_t>& offsets, std::string_view argument,
                   std::string_view field) {
  check_argument(offsets.front() == 0, "{}.{} must start at 0, got {}", argument, field, offsets);
  const auto decrease = std::ranges::is_sorted_until(offsets);
  check_argument(decrease == offsets.end(),
                 "{}.{} must be nondecreasing, got {}, which decreases at index {}", argument,
                 field, offsets, decrease - offsets.begin());
}

std::vector<int64_t> get_valid_lengths(const Lengths& lengths, int64_t batch, int64_t seq_len,
                                       std::string_view argument) {
  const std::vector<int64_t>& cu_seqlens = lengths.cu_seqlens;
  if (cu_seqlens.empty()) {
    check_argument(!lengths.lens.empty() || lengths.cu_seqlens_padded.empty(),
                   "{}.cu_seqlens_padded must be empty without lens or cu_seqlens, got {}",
                   argument, lengths.cu_seqlens_padded);
    return lengths.lens.empty() ? std::vector<int64_t>(batch, seq_len) : lengths.lens;
  }
  check_argument(lengths.lens.empty(),
                 "{0}.lens must be empty if {0}.cu_seqlens is set, got {1} and {2}", argument,
                 lengths.lens, cu_seqlens);
  check_offsets(cu_seqlens, argument, "cu_seqlens");
  std::vector<int64_t> lens(cu_seqlens.size() - 1);
  std::transform(cu_seqlens.begin() + 1, cu_seqlens.end(), cu_seqlens.begin(), lens.begin(),
                 std::minus{});
  return lens;
}

/// Throws std::invalid_argument for the field of `lengths` that is set.
void reject_lengths(const Lengths& lengths, std::string_view argument,
                    std::string_view constraint) {
  const bool has_lens = lengths.cu_seqlens.empty();
  check_argument(false, "{}.{} must {}, got {}", argument, has_lens ? "lens" : "cu_seqlens",
                 constraint, has_lens ? lengths.lens : lengths.cu_seqlens);
}

void assign_padded_offsets(SequenceLayout& sequences, const Lengths& lengths,
                           std::string_view argument) {
  check_argument(lengths.cu_seqlens_padded.empty(),
                 "{}.cu_seqlens_padded must be empty unless layout is thd, got {}", argument,
                 lengths.cu_seqlens_padded);
  if (std::ssize(sequences.spans) != sequences.batch) {
    reject_lengths(lengths, argument,
                   std::format("describe {} sequences, the batch size", sequences.batch));
  }
  int64_t batch = 0;
  for (SequenceSpan& sequence : sequences.spans) {
    sequence.batch = batch++;
    sequence.start = lengths.padding == PaddingSide::left ? sequences.seq_len - sequence.length : 0;
  }
}

void assign_packed_offsets(SequenceLayout& sequences, const Lengths& lengths,
                           std::string_view argument) {
  int64_t end = 0;
  for (SequenceSpan& sequence : sequences.spans) {
    sequence.start = end;
    end += sequence.length;
  }
  if (end > sequences.seq_len) {
    reject_lengths(lengths, argument,
                   std::format("total at most the tensor's {} tokens", sequences.seq_len));
  }
}

void assign_gapped_offsets(SequenceLayout& sequences, const std::vector<int64_t>& starts,
                           std::string_view argument) {
  check_offsets(starts, argument, "cu_seqlens_padded");
  check_argument(starts.size() == sequences.spans.size() + 1,
                 "{}.cu_seqlens_padded must have one more entry than the {} sequences, got {}",
                 argument, sequences.spans.size(), starts);
  check_argument(starts.back() <= sequences.seq_len,
                 "{}.cu_seqlens_padded must end within the tensor's {} tokens, got {}", argument,
                 sequences.seq_len, starts);
  for (size_t n = 0; n < sequences.spans.size(); ++n) {
    SequenceSpan& sequence = sequences.spans[n];
    check_argument(sequence.length <= starts[n + 1] - starts[n],
                   "{}.cu_seqlens_padded must allocate at least {} tokens to sequence {}, got {}",
                   argument, sequence.length, n, starts);
    sequence.start = starts[n];
  }
}

void check_axis_count(const at::Tensor& x, int64_t axis_count) {
  check_argument(x.defined(), "x must be a tensor, got an undefined tensor");
  check_argument(x.dim() == axis_count, "x must have {} axes for its layout, got shape {}",
                 axis_count, x.sizes());
}

}  // namespace

SequenceLayout resolve_lengths(Layout layout, const Lengths& lengths, int64_t batch,
                               int64_t seq_len, std::string_view argument) {
  check_argument(batch >= 0 && seq_len >= 0,
                 "{} must have batch >= 0 and seq_len >= 0, got {} and {}", argument, batch,
                 seq_len);
  check_argument(layout != Layout::thd || batch == 1, "{} must have batch size 1 for thd, got {}",
                 argument, batch);
  SequenceLayout sequences{.batch = batch, .seq_len = seq_len};
  const std::vector<int64_t> lens = get_valid_lengths(lengths, batch, seq_len, argument);
  sequences.spans.reserve(lens.size());
  for (const int64_t length : lens) {
    if (length < 0 || length > seq_len) {
      reject_lengths(lengths, argument, std::format("describe lengths in [0, {}]", seq_len));
    }
    check_argument(length <= lengths.max_seqlen.value_or(length),
                   "{}.max_seqlen must be >= {}, the length of sequence {}, got {}", argument,
                   length, sequences.spans.size(), lengths.max_seqlen.value_or(0));
    sequences.spans.push_back({.length = length});
  }
  if (layout != Layout::thd) {
    assign_padded_offsets(sequences, lengths, argument);
  } else if (lengths.cu_seqlens_padded.empty()) {
    assign_packed_offsets(sequences, lengths, argument);
  } else {
    assign_gapped_offsets(sequences, lengths.cu_seqlens_padded, argument);
  }
  return sequences;
}

int64_t get_batch_axis(Layout layout) {
  return layout == Layout::thd ? -1 : layout == Layout::sbhd ? 1 : 0;
}

int64_t get_sequence_axis(Layout layout) {
  return layout == Layout::bhsd ? 2 : layout == Layout::bshd ? 1 : 0;
}

int64_t get_head_axis(Layout layout) {
  return layout == Layout::bshd || layout == Layout::sbhd ? 2 : 1;
}

std::vector<int64_t> make_shape(Layout layout, int64_t batch, int64_t seq_len, int64_t heads,
                                int64_t head_dim) {
  std::vector<int64_t> sizes(layout == Layout::thd ? 3 : 4, batch);
  sizes[get_sequence_axis(layout)] = seq_len;
  sizes[get_head_axis(layout)] = heads;
  sizes.back() = head_dim;
  return sizes;
}

at::Tensor as_bshd(const at::Tensor& x, Layout layout) {
  check_axis_count(x, layout == Layout::thd ? 3 : 4);
  return layout == Layout::thd ? x.unsqueeze(0) : from_bshd(x, layout);
}

at::Tensor from_bshd(const at::Tensor& x, Layout layout) {
  check_axis_count(x, 4);
  if (layout == Layout::thd) {
    check_argument(x.size(0) == 1, "x must have batch size 1 for thd, got shape {}", x.sizes());
    return x.squeeze(0);
  }
  return layout == Layout::bshd ? x : x.transpose(1, get_sequence_axis(layout));
}

}  // namespace shardcheck
