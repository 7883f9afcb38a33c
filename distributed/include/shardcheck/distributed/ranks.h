#pragma once

#include <shardcheck/distributed/mesh.h>
#include <shardcheck/distributed/rank.h>
#include <shardcheck/distributed/run.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace shardcheck {

using RankFunction = std::function<Payload(const Rank&, const Payload& input)>;

/// Ranks that persist across runs and all execute one `RankFunction`. An instance is not
/// thread-safe; separate instances are independent.
class RankPool {
 public:
  virtual ~RankPool() = default;

  /// Calls `driver`, which calls `run`, and returns its result. If `is_multi_process()`, every
  /// process must call this: process 0 executes `driver` while the others serve its runs, and all
  /// return the same string or throw the same error.
  virtual std::string run_as_coordinator(const std::function<std::string()>& driver) {
    return driver();
  }

  /// Calls the function once on each rank of `mesh`, with `inputs[rank]`. A failure of the ranks is
  /// returned, not thrown, and does not affect the next run.
  virtual RunResult run(const Mesh& mesh, std::vector<Payload> inputs,
                        const RunOptions& options) = 0;

  /// Replaces the ranks' threads or processes, to clear the state that earlier runs left there.
  virtual void restart() = 0;

  /// Returns whether other processes call `run_as_coordinator` too.
  virtual bool is_multi_process() const { return false; }
};

/// Optional callbacks around each fork, for a runtime such as an interpreter. They run on the
/// thread that forks, which is not the thread that called `RankPool::run`.
struct ForkHooks {
  std::function<void()> before;
  std::function<void()> in_parent;
  std::function<void()> in_child;
};

/// Calls `create_rank_pool` with `backend`, `function`, `hooks` and otherwise default options.
std::unique_ptr<RankPool> start_ranks(Backend backend, RankFunction function, ForkHooks hooks = {});

/// Returns the number of processes that `mpiexec` started, or 0 if it did not start this one.
int get_mpi_world_size();

/// Returns whether this process should print: false on all but process 0 of an `mpiexec` or
/// `torchrun` job.
bool is_coordinator();

}  // namespace shardcheck
