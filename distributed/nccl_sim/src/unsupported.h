#pragma once

namespace shardcheck::nccl_sim {

/// Reports that the API function `name` is not simulated, and returns ncclInvalidUsage.
int reject_unsupported(const char* name);

}  // namespace shardcheck::nccl_sim
