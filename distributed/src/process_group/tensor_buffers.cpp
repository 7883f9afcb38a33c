#include "process_group/tensor_buffers.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace shardcheck::comm {
namespace {

/// Returns whether `access` cannot use the host memory at the data pointer of `tensor` directly.
bool needs_copy(const at::Tensor& tensor, AccessMode access) {
  return !tensor.is_cpu() || (access == AccessMode::strided && !tensor.is_contiguous());
}

/// Returns a view of `tensor` whose index order is the element order of `access`.
at::Tensor view_in_access_order(const at::Tensor& tensor, AccessMode access) {
  return access == AccessMode::strided ? tensor : tensor.as_strided({tensor.numel()}, {1});
}

/// Returns the elements of `tensor` in host memory. Device copies use the caller's current stream,
/// so they are ordered with its other work.
at::Tensor to_host_buffer(const at::Tensor& tensor, AccessMode access) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return needs_copy(tensor, access) ? view_in_access_order(tensor, access).cpu().contiguous()
                                    : tensor;
}

void write_tensor(const at::Tensor& tensor, AccessMode access, std::byte* data) {
  if (needs_copy(tensor, access)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const at::Tensor target = view_in_access_order(tensor, access);
    target.copy_(at::from_blob(data, target.sizes(), target.scalar_type()));
  } else {
    std::memcpy(tensor.mutable_data_ptr(), data, tensor.nbytes());
  }
}

void fill_with_poison(void* data, int64_t count, c10::ScalarType dtype) {
  constexpr int16_t integer_poison = -30'001;
  switch (dtype) {
    case at::kLong:
      std::fill_n(static_cast<int64_t*>(data), count, integer_poison);
      break;
    case at::kInt:
      std::fill_n(static_cast<int32_t*>(data), count, integer_poison);
      break;
    case at::kBool:
      std::memset(data, 1, count);
      break;
    default:
      // All bits set is NaN in every float format. Other dtypes often contain packed data, and
      // repeated 0xA5 bytes are negative for every integer size.
      const bool is_floating = c10::isFloatingType(dtype) || c10::isComplexType(dtype);
      std::memset(data, is_floating ? 0xFF : 0xA5, count * c10::elementSize(dtype));
  }
}

bool has_overlap(const at::Tensor& a, const at::Tensor& b) {
  if (!has_memory(a) || !has_memory(b) || a.device() != b.device()) {
    return false;
  }
  const auto a_start = reinterpret_cast<uintptr_t>(a.const_data_ptr());
  const auto b_start = reinterpret_cast<uintptr_t>(b.const_data_ptr());
  return a_start < b_start + get_byte_extent(b) && b_start < a_start + get_byte_extent(a);
}

}  // namespace

size_t get_byte_extent(const at::Tensor& tensor) {
  return tensor.is_contiguous() ? tensor.nbytes()
                                : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                                   tensor.itemsize());
}

bool has_memory(const at::Tensor& tensor) {
  return tensor.numel() > 0 &&
         tensor.storage().nbytes() >=
             tensor.storage_offset() * tensor.itemsize() + get_byte_extent(tensor);
}

void move_to_cpu(std::vector<at::Tensor>& tensors) {
  for (at::Tensor& tensor : tensors) {
    if (tensor.defined() && !tensor.is_cpu()) {
      tensor = tensor.detach().cpu();
    }
  }
}

SharedBuffer read_buffers(const TensorBuffers& buffers) {
  size_t size = 0;
  for (const at::Tensor& tensor : buffers.tensors) {
    size += tensor.nbytes();
  }
  SharedBuffer bytes(size);
  std::byte* cursor = bytes.data();
  for (const at::Tensor& tensor : buffers.tensors) {
    copy_bytes(cursor, to_host_buffer(tensor, buffers.access).const_data_ptr(), tensor.nbytes());
    cursor += tensor.nbytes();
  }
  return bytes;
}

void write_buffers(const TensorBuffers& buffers, const SharedBuffer& bytes) {
  size_t offset = 0;
  for (const at::Tensor& tensor : buffers.tensors) {
    TORCH_INTERNAL_ASSERT(offset + tensor.nbytes() <= bytes.size());
    if (has_memory(tensor)) {
      write_tensor(tensor, buffers.access, bytes.data() + offset);
    }
    offset += tensor.nbytes();
  }
}

bool matches_bytes(const TensorBuffers& buffers, const SharedBuffer& bytes) {
  const std::byte* cursor = bytes.data();
  for (const at::Tensor& tensor : buffers.tensors) {
    if (has_memory(tensor) && std::memcmp(to_host_buffer(tensor, buffers.access).const_data_ptr(),
                                          cursor, tensor.nbytes()) != 0) {
      return false;
    }
    cursor += tensor.nbytes();
  }
  return true;
}

SharedBuffer scale_elements(const SharedBuffer& bytes, c10::ScalarType dtype, double factor) {
  const int64_t count = bytes.size() / c10::elementSize(dtype);
  return read_buffers({{at::from_blob(bytes.data(), {count}, dtype).mul(factor)}});
}

void poison_buffers(const TensorBuffers& buffers) {
  for (const at::Tensor& tensor : buffers.tensors) {
    if (!has_memory(tensor)) {
      continue;
    }
    if (needs_copy(tensor, buffers.access)) {
      const SharedBuffer host_buffer(tensor.nbytes());
      fill_with_poison(host_buffer.data(), tensor.numel(), tensor.scalar_type());
      write_tensor(tensor, buffers.access, host_buffer.data());
    } else {
      fill_with_poison(tensor.mutable_data_ptr(), tensor.numel(), tensor.scalar_type());
    }
  }
}

bool has_overlap(const TensorBuffers& a, const TensorBuffers& b) {
  return std::ranges::any_of(a.tensors, [&](const at::Tensor& x) {
    return std::ranges::any_of(b.tensors, [&](const at::Tensor& y) { return has_overlap(x, y); });
  });
}

}  // namespace shardcheck::comm
