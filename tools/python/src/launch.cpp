#include "launch.h"

#include <shardcheck/internal/skip_kinds.h>

#include <c10/util/ScopeExit.h>

#include <exception>
#include <stdexcept>

namespace shardcheck::python {
namespace {

/// Handles Python signals between runs, and appends a Python traceback to failures without one.
class PythonRankPool final : public RankPool {
 public:
  PythonRankPool(std::unique_ptr<RankPool> pool, PyObjectPtr config)
      : config_(std::move(config)), pool_(std::move(pool)) {}

  std::string run_as_coordinator(const std::function<std::string()>& driver) override {
    return pool_->run_as_coordinator(driver);
  }

  RunResult run(const Mesh& mesh, std::vector<Payload> inputs, const RunOptions& options) override {
    RunResult result = pool_->run(mesh, std::move(inputs), options);
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
    if (result.outcome != RunStatus::completed) {
      const py::object traceback = config_->attr("pop_traceback")(result.rank);
      if (result.outcome != RunStatus::threw && result.outcome != RunStatus::skipped) {
        result.message += traceback.cast<std::string>();
      }
    }
    return result;
  }

  void restart() override { pool_->restart(); }
  bool is_multi_process() const override { return pool_->is_multi_process(); }

 private:
  PyObjectPtr config_;
  std::unique_ptr<RankPool> pool_;
};

/// Calls `callback` from a fork hook, which must not throw.
void call_fork_callback(const py::object& callback) {
  try {
    if (!callback.is_none()) {
      callback();
    }
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable(callback);
  }
}

/// Sets the fields of `options` that Python ranks require, from `config` (a `LaunchConfig`).
void apply_launch_config(const PyObjectPtr& config, LaunchOptions& options) {
  options.backend = parse_enum<Backend>(config->attr("backend").cast<std::string>(), "backend");
  options.fork_hooks = make_fork_hooks(config->attr("runtime").attr("initialize_rank_process"));
  options.make_spawn_command = [config] {
    const py::gil_scoped_acquire gil;
    return SpawnCommand{config->attr("get_spawn_arguments")().cast<std::vector<std::string>>(),
                        config->attr("serialize_setup")().cast<std::string>(),
                        /*use_fork_server=*/true};
  };
  // Under mpiexec, the library connects the nccl backend's job itself.
  if (options.backend != Backend::nccl || get_mpi_world_size() == 0) {
    options.get_job = make_job_getter(config->attr("get_job"));
  }
}

}  // namespace

RankFunction wrap_python_rank(RankFunction function, py::object runtime) {
  return [function = std::move(function), runtime = share_object(std::move(runtime))](
             const Rank& rank, const Payload& input) {
    const py::gil_scoped_acquire gil;
    const auto translate_error = [&](const py::error_already_set& error) {
      if (const py::object reason = runtime->attr("get_skip_reason")(error.value());
          !reason.is_none()) {
        return std::make_exception_ptr(SkipRun(reason.cast<std::string>()));
      }
      const py::object frames = error.trace() ? error.trace() : py::none();
      return std::make_exception_ptr(std::runtime_error(
          runtime->attr("format_error")(error.value(), frames).cast<std::string>()));
    };
    const py::object end_run = runtime->attr("end_run");
    const auto run_guard = c10::make_scope_exit([&] { end_run(); });
    try {
      runtime->attr("begin_run")(rank);
      const py::gil_scoped_release no_gil;
      return function(rank, input);
    } catch (const py::error_already_set& error) {
      std::rethrow_exception(translate_error(error));
    } catch (const std::exception&) {
      // Autograd leaves the exception of a Python `backward` pending.
      if (PyErr_Occurred() != nullptr) {
        std::rethrow_exception(translate_error(py::error_already_set()));
      }
      throw;
    }
  };
}

ForkHooks make_fork_hooks(py::object in_child) {
  const auto gil_state = std::make_shared<PyGILState_STATE>();
  const PyObjectPtr flush_output =
      share_object(py::module_::import("shardcheck._launch.rank_runtime").attr("flush_output"));
  return {.before =
              [=] {
                *gil_state = PyGILState_Ensure();
                call_fork_callback(*flush_output);
                PyOS_BeforeFork();
              },
          .in_parent =
              [=] {
                PyOS_AfterFork_Parent();
                PyGILState_Release(*gil_state);
              },
          .in_child =
              [in_child = share_object(std::move(in_child))] {
                PyOS_AfterFork_Child();
                call_fork_callback(*in_child);
                PyEval_SaveThread();
              }};
}

std::function<RunningJob()> make_job_getter(py::object get_job) {
  return [get_job = share_object(std::move(get_job))] {
    const py::gil_scoped_acquire gil;
    const PyObjectPtr job = share_object((*get_job)());
    const auto make_backend = [job](const RunningJob::Store& store, int rank, int size) {
      const py::gil_scoped_acquire rank_gil;
      return job->attr("make_backend")(store, rank, size).cast<c10::intrusive_ptr<c10d::Backend>>();
    };
    return RunningJob{.store = job->attr("store").cast<RunningJob::Store>(),
                      .rank = job->attr("rank").cast<int>(),
                      .size = job->attr("size").cast<int>(),
                      .make_backend = make_backend,
                      .device = job->attr("device").cast<c10::Device>()};
  };
}

RankPoolFactory make_pool_factory(py::object launcher) {
  // A pool that is created while an earlier one exists is that pool's simulated fallback, so its
  // backend must not be replaced by the job's. The GIL guards `first_config`.
  return [launcher = share_object(std::move(launcher)),
          first_config = std::make_shared<PyObjectPtr::weak_type>()](LaunchOptions options,
                                                                     RankFunction function) {
    PyObjectPtr config;
    {
      const py::gil_scoped_acquire gil;
      py::dict overrides;
      if (!first_config->expired()) {
        overrides["is_default_backend"] = false;
      }
      config = share_object((*launcher)(
          to_string(options.backend), to_string(options.device.value_or(c10::kCPU)), **overrides));
      if (first_config->expired()) {
        *first_config = config;
      }
      apply_launch_config(config, options);
      function = wrap_python_rank(std::move(function), config->attr("runtime"));
    }
    return std::make_unique<PythonRankPool>(create_rank_pool(options, std::move(function)), config);
  };
}

}  // namespace shardcheck::python
