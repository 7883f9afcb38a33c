#pragma once

#include <shardcheck/distributed/create_rank_pool.h>

#include "bindings.h"

// All functions here must be called with the GIL held. Their results may be called without it.
namespace shardcheck::python {

/// A `RankFunction` that Python can hold and pass back, but not call.
struct RankFunctionHandle {
  RankFunction function;
};

/// Wraps `function` to run inside the `torch.distributed` state that `runtime` (a `RankRuntime`)
/// sets up, and to convert Python exceptions to messages with a traceback.
RankFunction wrap_python_rank(RankFunction function, py::object runtime);

/// Returns the fork hooks that `os.fork` runs. The child also calls `in_child` unless it is None.
ForkHooks make_fork_hooks(py::object in_child);

/// Returns a `LaunchOptions::get_job` that converts the `TorchrunJob` that `get_job()` returns.
std::function<RunningJob()> make_job_getter(py::object get_job);

/// Returns a factory for pools whose ranks run Python. `launcher(backend, device_type)` returns the
/// `LaunchConfig` of each pool.
RankPoolFactory make_pool_factory(py::object launcher);

}  // namespace shardcheck::python
