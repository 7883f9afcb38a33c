#pragma once

#include "engine/shared_buffer.h"

#include <ATen/core/Tensor.h>

#include <vector>

// The only code that touches the memory of a rank's tensors.
namespace shardcheck::comm {

/// How an operation reads or writes a list of tensors.
enum class AccessMode {
  raw,      ///< In memory order, ignoring strides, like a native transport.
  strided,  ///< In index order, where ProcessGroupNCCL copies through a flat buffer.
};

struct TensorBuffers {
  std::vector<at::Tensor> tensors;
  AccessMode access = AccessMode::raw;
};

/// Returns a concatenated copy of the elements of `buffers`.
SharedBuffer read_buffers(const TensorBuffers& buffers);
void write_buffers(const TensorBuffers& buffers, const SharedBuffer& bytes);
/// Returns whether `buffers` contains `bytes`. A tensor whose storage was freed counts as equal.
bool matches_bytes(const TensorBuffers& buffers, const SharedBuffer& bytes);

/// Returns the elements of `bytes` multiplied by `factor` and rounded to `dtype`.
SharedBuffer scale_elements(const SharedBuffer& bytes, c10::ScalarType dtype, double factor);

/// Fills `buffers` with NaN. Integers get a negative value, which fails as a size or an index
/// instead of causing a huge allocation.
void poison_buffers(const TensorBuffers& buffers);

/// Returns whether the address range of any tensor in `a` intersects that of any tensor in `b`.
bool has_overlap(const TensorBuffers& a, const TensorBuffers& b);

/// Replaces each tensor that is on a device with a copy on the CPU.
void move_to_cpu(std::vector<at::Tensor>& tensors);

/// Returns false if `tensor` is empty, or if its storage was freed by resizing it.
bool has_memory(const at::Tensor& tensor);

/// Returns the number of bytes from the first element of `tensor` to the end of its last.
size_t get_byte_extent(const at::Tensor& tensor);

}  // namespace shardcheck::comm
