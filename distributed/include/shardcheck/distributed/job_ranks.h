#pragma once

#include <shardcheck/distributed/ranks.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <functional>
#include <memory>

namespace shardcheck {

/// A job with one process per rank, such as `torchrun` starts, and its c10d backend.
struct RunningJob {
  using Store = c10::intrusive_ptr<c10d::Store>;

  /// A store that all processes share, such as `getStore()` of the job's default group.
  Store store;
  int rank = 0;
  int size = 1;
  /// Creates this process's backend for a new group, such as `ProcessGroupGloo(store, rank, size)`.
  /// The members call it collectively, on their rank's thread, with a store private to the group.
  /// The job's default group is never used, because a failed run leaves operations pending.
  std::function<c10::intrusive_ptr<c10d::Backend>(const Store& store, int rank, int size)>
      make_backend;
  /// This process's device, used by runs whose `RunOptions::device` has its type.
  c10::Device device = c10::kCPU;
};

/// Returns the store, rank and size of the job that `torchrun` or `mpiexec` started, or else of a
/// single-process job. Every process must call it.
RunningJob get_job_context();

/// Creates a pool whose ranks execute `function` and communicate through `job.make_backend`. Every
/// process calls `run_as_coordinator`, mesh rank r is process r, and a mesh larger than the job is
/// skipped. Process 0 validates each operation, so deadlocks and mismatches get the same reports as
/// on the simulated mesh. Throws std::invalid_argument if `job` is incomplete.
std::unique_ptr<RankPool> start_ranks(RunningJob job, RankFunction function);

}  // namespace shardcheck
