#pragma once

#include <ATen/core/Tensor.h>
#include <nccl.h>

#include <utility>
#include <vector>

namespace shardcheck::nccl_sim {

/// Exposes the buffers of one call as CPU tensors. Before the process initializes CUDA they must be
/// host memory, and are used directly. Afterward they are copied on the call's stream.
class StagingBuffers {
 public:
  StagingBuffers(at::ScalarType dtype, int device, cudaStream_t stream);

  at::Tensor stage_input(const void* data, int64_t count) const;
  at::Tensor stage_output(void* data, int64_t count);
  /// Copies the staged outputs to the caller's buffers.
  void flush_outputs() const;

 private:
  void copy_on_stream(void* destination, const void* source, size_t byte_count) const;

  at::ScalarType dtype_;
  int device_;
  cudaStream_t stream_;
  bool is_staged_;
  std::vector<std::pair<void*, at::Tensor>> outputs_;
};

}  // namespace shardcheck::nccl_sim
