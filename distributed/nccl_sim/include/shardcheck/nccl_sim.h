#pragma once

// shardcheck::nccl_sim implements NCCL's C API on the simulated mesh. Code written against <nccl.h>
// links it instead of NCCL, and needs this header only to run inside a check.

#include <shardcheck/distributed/rank.h>

#include <nccl.h>

namespace shardcheck {

/// Returns this rank's communicator for `group`, valid for the lifetime of `group`. Throws
/// std::invalid_argument if `group` uses a native backend.
///
///     at::Tensor my_attention(const shardcheck::Shard& x) {
///       return my_ring(x.q, x.k, x.v, shardcheck::nccl_comm(x.group));
///     }
ncclComm_t nccl_comm(const ProcessGroupPtr& group);

}  // namespace shardcheck
