#pragma once

#include <shardcheck/distributed/devices.h>
#include <shardcheck/distributed/fresh_ranks.h>
#include <shardcheck/distributed/job_ranks.h>
#include <shardcheck/distributed/ranks.h>

#include <functional>
#include <memory>
#include <optional>

namespace shardcheck {

/// Selects how ranks are started and where they compute.
struct LaunchOptions {
  Backend backend = Backend::processes;
  /// If set, it and `allow_tf32` override the same fields of each run's `RunOptions`.
  std::optional<c10::DeviceType> device;
  bool allow_tf32 = false;
  /// If `device` is CUDA, runs are skipped unless the machine meets these requirements.
  GpuRequirements gpu_requirements;
  /// Gives each (mesh, first_rank) its own processes on `processes` and `spawn`, so that code may
  /// cache its rank, world size and groups in globals.
  bool pool_per_mesh = false;
  ForkHooks fork_hooks;
  /// Required for `spawn`. If set, `processes` switches to `spawn` once this process has
  /// initialized CUDA. Called at most once for each pool.
  std::function<SpawnCommand()> make_spawn_command;
  /// Required for `gloo` and optional for `nccl`. Every process of the job calls it.
  std::function<RunningJob()> get_job;
};

/// Creates a pool whose ranks execute `function`; spawned ranks execute the function that their
/// program passes to `serve_as_rank`. Threads and processes start at the first run that needs them.
/// Throws std::invalid_argument if this build or `options` lacks what the backend requires.
std::unique_ptr<RankPool> create_rank_pool(const LaunchOptions& options, RankFunction function);

/// A replacement for `create_rank_pool`, such as one that adds an interpreter's fork hooks.
using RankPoolFactory =
    std::function<std::unique_ptr<RankPool>(const LaunchOptions&, RankFunction)>;

}  // namespace shardcheck
