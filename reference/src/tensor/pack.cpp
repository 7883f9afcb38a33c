#include <shardcheck/reference/layout.h>

#include "common/check_argument.h"
#include "common/thread_pool.h"
#include "tensor/strided_view.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

namespace shardcheck {
namespace {

/// Returns the source slot of each token slot of the result, or -1 for zeros. A slot is
/// batch * seq_len + token index.
std::vector<int64_t> find_sources(const SequenceLayout& src, const SequenceLayout& dst) {
  std::vector<int64_t> sources(dst.batch * dst.seq_len, -1);
  for (size_t n = 0; n < dst.spans.size(); ++n) {
    int64_t* first = sources.data() + dst.spans[n].batch * dst.seq_len + dst.spans[n].start;
    std::iota(first, first + dst.spans[n].length,
              src.spans[n].batch * src.seq_len + src.spans[n].start);
  }
  return sources;
}

/// A [batch, seq_len, heads, head_dim] tensor with contiguous channels. Strides are in bytes.
struct ByteView {
  explicit ByteView(const at::Tensor& x)
      : data(static_cast<std::byte*>(const_cast<void*>(x.const_data_ptr()))),
        seq_len(x.size(1)),
        heads(x.size(2)),
        head_bytes(x.size(3) * x.element_size()),
        batch_stride(x.stride(0) * x.element_size()),
        token_stride(x.stride(1) * x.element_size()),
        head_stride(x.stride(2) * x.element_size()) {}

  std::byte* at(int64_t slot) const {
    return data + slot / seq_len * batch_stride + slot % seq_len * token_stride;
  }
  bool has_contiguous_heads() const { return heads == 1 || head_stride == head_bytes; }
  bool has_contiguous_tokens() const {
    return has_contiguous_heads() && token_stride == heads * head_bytes;
  }

  std::byte* data;
  int64_t seq_len, heads, head_bytes, batch_stride, token_stride, head_stride;
};

/// Copies `count` consecutive slots from `src` to `dst`, or writes zeros if `source` is -1.
void copy_run(const ByteView& src, int64_t source, const ByteView& dst, int64_t target,
              int64_t count) {
  const int64_t head_copy_count =
      src.has_contiguous_heads() && dst.has_contiguous_heads() ? 1 : dst.heads;
  const int64_t token_copy_count =
      src.has_contiguous_tokens() && dst.has_contiguous_tokens() ? 1 : count;
  const int64_t size =
      dst.head_bytes * (head_copy_count == 1 ? dst.heads : 1) * (token_copy_count == 1 ? count : 1);
  const std::byte* src_data = source < 0 ? nullptr : src.at(source);
  std::byte* dst_data = dst.at(target);
  for (int64_t token = 0; token < token_copy_count; ++token) {
    for (int64_t head = 0; head < head_copy_count; ++head) {
      std::byte* segment = dst_data + token * dst.token_stride + head * dst.head_stride;
      if (src_data == nullptr) {
        std::memset(segment, 0, size);
      } else {
        std::memcpy(segment, src_data + token * src.token_stride + head * src.head_stride, size);
      }
    }
  }
}

void copy_slots(const ByteView& src, std::span<const int64_t> sources, const ByteView& dst) {
  // memcpy switches to a slower algorithm for longer copies.
  const int64_t max_run_length = 1 + (int64_t{1} << 16) / (dst.heads * dst.head_bytes);
  const auto copy_chunk = [&](int64_t slot, int64_t end) {
    while (slot < end) {
      // A run stays within one batch entry of both tensors.
      const int64_t source = sources[slot];
      const int64_t max_count =
          std::min({max_run_length, end - slot, dst.seq_len - slot % dst.seq_len,
                    source < 0 ? dst.seq_len : src.seq_len - source % src.seq_len});
      int64_t count = 1;
      while (count < max_count && sources[slot + count] == (source < 0 ? source : source + count)) {
        ++count;
      }
      copy_run(src, source, dst, slot, count);
      slot += count;
    }
  };
  detail::parallel_copy(std::ssize(sources), dst.heads * dst.head_bytes, copy_chunk);
}

/// Copies spans `src` of `x` [batch, seq_len, heads, head_dim] to spans `dst` of a new tensor.
at::Tensor copy_sequences(const at::Tensor& x, const SequenceLayout& src, const SequenceLayout& dst,
                          Layout layout) {
  const std::vector<int64_t> sources = find_sources(src, dst);
  if (detail::is_materialized_on_cpu(x) && !x.requires_grad() && x.stride(3) == 1 &&
      x.numel() > 0) {
    at::Tensor result = detail::allocate_uninitialized(
        make_shape(layout, dst.batch, dst.seq_len, x.size(2), x.size(3)), x.scalar_type());
    copy_slots(ByteView(x), sources, ByteView(as_bshd(result, layout)));
    return result;
  }
  // ATen operations support any device and autograd.
  const at::Tensor zero_padded_slots = at::constant_pad_nd(x.flatten(0, 1), {0, 0, 0, 0, 1, 0});
  const at::Tensor index = at::tensor(sources, x.options().dtype(at::kLong)).add(1);
  const at::Tensor gathered = zero_padded_slots.index_select(0, index);
  return from_bshd(gathered.unflatten(0, {dst.batch, dst.seq_len}), layout).contiguous();
}

void check_padded_layout(Layout layout) {
  detail::check_argument(layout != Layout::thd,
                         "layout must be a padded layout (bshd, sbhd or bhsd), got thd");
}

std::vector<int64_t> compute_cu_seqlens(const SequenceLayout& sequences) {
  std::vector<int64_t> cu_seqlens = {0};
  for (const SequenceSpan& sequence : sequences.spans) {
    cu_seqlens.push_back(cu_seqlens.back() + sequence.length);
  }
  return cu_seqlens;
}

}  // namespace

at::Tensor pack(const at::Tensor& x, Layout layout, const Lengths& lengths) {
  check_padded_layout(layout);
  const at::Tensor src = as_bshd(x, layout);
  Lengths padded = lengths;
  padded.cu_seqlens_padded.clear();
  const auto sources = resolve_lengths(layout, padded, src.size(0), src.size(1), "lengths");
  const Lengths packed{.cu_seqlens = compute_cu_seqlens(sources),
                       .cu_seqlens_padded = lengths.cu_seqlens_padded};
  const int64_t token_count =
      (packed.cu_seqlens_padded.empty() ? packed.cu_seqlens : packed.cu_seqlens_padded).back();
  return copy_sequences(
      src, sources, resolve_lengths(Layout::thd, packed, 1, token_count, "lengths"), Layout::thd);
}

at::Tensor unpack(const at::Tensor& x, Layout layout, const Lengths& lengths) {
  check_padded_layout(layout);
  const at::Tensor src = as_bshd(x, Layout::thd);
  const SequenceLayout sources = resolve_lengths(Layout::thd, lengths, 1, src.size(1), "lengths");
  const Lengths padded{.cu_seqlens = compute_cu_seqlens(sources), .padding = lengths.padding};
  int64_t seq_len = lengths.max_seqlen.value_or(0);
  for (const SequenceSpan& sequence : sources.spans) {
    seq_len = std::max(seq_len, sequence.length);
  }
  const auto dst = resolve_lengths(layout, padded, std::ssize(sources.spans), seq_len, "lengths");
  return copy_sequences(src, sources, dst, layout);
}

}  // namespace shardcheck
