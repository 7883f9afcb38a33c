// The only code that uses ProcessGroupNCCL.
#include "launch/job/nccl_module.h"

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <chrono>

c10d::Backend* shardcheck_make_nccl_backend(const shardcheck::RunningJob::Store& store, int rank,
                                            int size, c10::Device device) {
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  // NCCL's timeout aborts the process, so `RunOptions::timeout` must expire first.
  options->timeout = std::chrono::hours(24);
  auto backend = c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, size, options);
  // Connecting eagerly gives one communicator for the group, which matches `Ordering::strict`.
  backend->setBoundDeviceId(device);
  backend->eagerConnectSingleDevice(device);
  return backend.release();
}
