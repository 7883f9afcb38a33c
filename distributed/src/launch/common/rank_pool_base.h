#pragma once

#include "engine/protocol.h"

#include <shardcheck/distributed/fresh_ranks.h>
#include <shardcheck/distributed/job_ranks.h>

#include <memory>
#include <optional>
#include <vector>

// The base class and the factories of the backends' rank pools.
namespace shardcheck::comm {

/// Validates a run's arguments and device, for every backend.
class RankPoolBase : public RankPool {
 public:
  RankPoolBase();

  RunResult run(const Mesh& mesh, std::vector<Payload> inputs, const RunOptions& options) final;

  /// Runs `tasks[r]` on rank r. There is at least one task, and all share their mesh and options.
  virtual RunResult run_tasks(std::vector<RankTask> tasks) = 0;
};

/// Creates a pool that runs each rank on a thread of this process.
std::unique_ptr<RankPool> create_thread_pool(RankFunction function);

/// Creates a pool whose ranks `command` starts, directly or through a fork server.
std::unique_ptr<RankPool> create_spawn_pool(SpawnCommand command, bool pool_per_mesh);

/// Creates a pool in which mesh rank r is process r of `job`, or without a `job` of MPI_COMM_WORLD.
std::unique_ptr<RankPool> create_job_pool(std::optional<RunningJob> job, RankFunction function);

/// Returns `get_job_context()` with this process's GPU and a factory for ProcessGroupNCCL. Throws
/// std::invalid_argument in a build without the nccl module.
RunningJob get_nccl_job();

}  // namespace shardcheck::comm
