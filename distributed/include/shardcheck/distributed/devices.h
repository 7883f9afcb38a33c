#pragma once

#include <optional>
#include <string>

namespace shardcheck {

/// The GPUs that a test requires.
struct GpuRequirements {
  /// The minimum number of CUDA GPUs. Any number of simulated ranks can share one.
  int gpus = 1;
  /// The minimum compute capability of each GPU, such as 8.0 for fused bf16 kernels.
  double compute_capability = 0;
};

/// Returns the reason to skip if `requirements` are unmet, such as "needs 2 GPUs, and this machine
/// has 1". With SHARDCHECK_REQUIRE=cuda in the environment, throws the reason as
/// std::invalid_argument instead. Does not initialize CUDA in this process.
std::optional<std::string> find_unmet_requirement(const GpuRequirements& requirements);

/// Returns whether this process has initialized CUDA, after which forked children cannot use it.
bool is_cuda_initialized();

}  // namespace shardcheck
