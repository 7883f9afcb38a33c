#include "staging_buffers.h"

#include "cuda/driver_api.h"
#include "errors.h"

#include <shardcheck/distributed/devices.h>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>

#include <format>

namespace shardcheck::nccl_sim {

StagingBuffers::StagingBuffers(at::ScalarType dtype, int device, cudaStream_t stream)
    : dtype_(dtype), device_(device), stream_(stream), is_staged_(is_cuda_initialized()) {}

at::Tensor StagingBuffers::stage_input(const void* data, int64_t count) const {
  if (!is_staged_) {
    return at::from_blob(const_cast<void*>(data), {count}, dtype_);
  }
  at::Tensor tensor = at::empty({count}, dtype_);
  copy_on_stream(tensor.mutable_data_ptr(), data, tensor.nbytes());
  return tensor;
}

at::Tensor StagingBuffers::stage_output(void* data, int64_t count) {
  return is_staged_ ? outputs_.emplace_back(data, at::empty({count}, dtype_)).second
                    : at::from_blob(data, {count}, dtype_);
}

void StagingBuffers::flush_outputs() const {
  for (const auto& [data, tensor] : outputs_) {
    copy_on_stream(data, tensor.const_data_ptr(), tensor.nbytes());
  }
}

void StagingBuffers::copy_on_stream(void* destination, const void* source,
                                    size_t byte_count) const {
  if (byte_count == 0) {
    return;
  }
  static const comm::CudaDriverApi driver(comm::CudaDriverApi::if_loaded);
  const auto call_checked = [](const char* name, auto... arguments) {
    if (!driver.call_function(name, arguments...)) {
      throw Error(ncclUnhandledCudaError, std::format("{} failed while staging a buffer", name));
    }
  };
  // The default stream belongs to the current context, which may differ from the communicator's.
  void* context = nullptr;
  call_checked("cuDevicePrimaryCtxRetain", &context, device_);
  const auto release_context =
      c10::make_scope_exit([&] { driver.call_function("cuDevicePrimaryCtxRelease_v2", device_); });
  call_checked("cuCtxPushCurrent_v2", context);
  const auto pop_context =
      c10::make_scope_exit([&] { driver.call_function("cuCtxPopCurrent_v2", &context); });
  using CUdeviceptr = unsigned long long;
  call_checked("cuMemcpyAsync", reinterpret_cast<CUdeviceptr>(destination),
               reinterpret_cast<CUdeviceptr>(source), byte_count, stream_);
  call_checked("cuStreamSynchronize", stream_);
}

}  // namespace shardcheck::nccl_sim
