#pragma once

#include <optional>
#include <string>
#include <vector>

namespace shardcheck::comm {

/// Returns 10 * major + minor for each visible GPU, without initializing CUDA in this process.
const std::vector<int>& get_compute_capabilities();

/// Loads libtorch_cuda.so, which shardcheck does not link. Returns the reason if it is unavailable.
const std::optional<std::string>& load_cuda_kernels();

}  // namespace shardcheck::comm
