#pragma once

#include <shardcheck/nccl_sim.h>

#include <functional>

#if NCCL_VERSION_CODE < NCCL_VERSION(2, 28, 0)
// nccl_sim defines these functions even if the installed <nccl.h> does not declare them.
extern "C" {
ncclResult_t ncclAlltoAll(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t);
ncclResult_t ncclGather(const void*, void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t);
ncclResult_t ncclScatter(const void*, void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t);
}
#endif

namespace shardcheck::test {

/// Throws with NCCL's error message unless `result` is ncclSuccess.
void check_nccl(ncclResult_t result);

/// Returns a process group that calls NCCL's API on `comm` like ProcessGroupNCCL, but on host
/// memory.
ProcessGroupPtr make_nccl_api_group(ncclComm_t comm);

/// Runs `function` on `world_size` threads, each with a communicator from ncclCommInitRank.
void run_on_nccl_threads(int world_size,
                         const std::function<void(ncclComm_t comm, int rank)>& function);

}  // namespace shardcheck::test
