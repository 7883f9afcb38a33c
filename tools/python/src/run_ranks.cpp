// Bindings for Rank, Trace and runs without a check.

#include <shardcheck/distributed/run_ranks.h>
#include <shardcheck/internal/rank_warnings.h>

#include "launch.h"

namespace shardcheck::python {
namespace {

/// Wraps a Python function that takes a Rank and returns bytes.
RankFunctionHandle wrap_bytes_function(py::object function) {
  return {[function = share_object(std::move(function))](const Rank& rank, const Payload&) {
    const py::gil_scoped_acquire gil;
    return Payload{.text = (*function)(rank).cast<std::string>()};
  }};
}

/// Runs `handle` once on the mesh of `case_json`, and returns the fields of a Python `RunResult`.
py::dict run_rank_function(const RankFunctionHandle& handle, py::object launcher,
                           const std::string& backend, const c10::Device& device,
                           const std::string& case_json, const std::string& ordering,
                           double timeout_seconds) {
  const Case c = parse_case(case_json);
  const std::chrono::duration<double> timeout(timeout_seconds);
  const RunOptions options = {.seed = c.seed,
                              .ordering = parse_enum<Ordering>(ordering, "ordering"),
                              .first_rank = c.first_rank,
                              .timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout)};
  const LaunchOptions launch_options = {.backend = parse_enum<Backend>(backend, "backend"),
                                        .device = device.type()};
  const RankPoolFactory create_pool = make_pool_factory(std::move(launcher));
  const RunResult run = [&] {
    const py::gil_scoped_release no_gil;
    return run_once(*create_pool(launch_options, handle.function), c.mesh, options);
  }();
  py::list results;
  for (const Payload& result : run.results) {
    results.append(py::bytes(result.text));
  }
  return py::dict("outcome"_a = to_string(run.outcome), "rank"_a = run.rank,
                  "message"_a = run.message, "results"_a = results, "trace"_a = run.trace,
                  "notes"_a = run.notes);
}

/// Calls `serve_as_rank`. `load_rank(setup)` returns a `RankRuntime` and a `RankFunctionHandle`.
void serve_as_python_rank(const py::object& load_rank) {
  const ForkHooks fork_hooks = make_fork_hooks(py::none());
  const py::gil_scoped_release no_gil;
  serve_as_rank(
      [&](const std::string& setup) {
        const py::gil_scoped_acquire gil;
        const auto [runtime, handle] =
            load_rank(py::bytes(setup)).cast<std::pair<py::object, RankFunctionHandle>>();
        return wrap_python_rank(handle.function, runtime);
      },
      fork_hooks);
}

void bind_trace(py::module_& module) {
  py::class_<TraceEvent>(module, "Call", "One communication operation on one rank.")
      .def_readonly("name", &TraceEvent::name, "'all_to_all', 'all_gather', 'send' and so on.")
      .def_readonly("bytes_sent", &TraceEvent::bytes_sent, "Payload bytes sent to other ranks.")
      .def_readonly("bytes_received", &TraceEvent::bytes_received,
                    "Payload bytes received from other ranks.")
      .def_readonly("peers", &TraceEvent::peers, "The ranks that it exchanges data with.")
      .def_readonly("group", &TraceEvent::group, "'world', a mesh axis, or 'subgroup N'.");
  py::class_<Trace>(module, "Trace", "Every rank's operations in one run, in order.")
      .def_readonly("ranks", &Trace::ranks)
      .def("count", &Trace::count, "rank"_a, "name"_a,
           "Returns the number of operations called `name` on `rank`.")
      .def("bytes_sent", &Trace::bytes_sent, "rank"_a)
      .def("bytes_received", &Trace::bytes_received, "rank"_a)
      .def("chrome_trace", &chrome_trace, "Returns the trace as JSON that Perfetto opens.");
}

}  // namespace

void bind_ranks(py::module_& module) {
  py::class_<Rank>(module, "Rank", "One rank's process groups and device.")
      .def_readonly("group", &Rank::group, "The process group of all ranks of the mesh.")
      .def_readonly("axes", &Rank::axes, "The process group along each named axis of the mesh.")
      .def_readonly("global_rank", &Rank::global_rank, "Equals `torch.distributed.get_rank()`.")
      .def_property_readonly(
          "device", [](const Rank& rank) { return rank.device; },
          "The device that this rank computes on.");
  bind_trace(module);
  const py::class_<RankFunctionHandle> handle_class(module, "RankFunctionHandle");
  module.def("wrap_bytes_function", &wrap_bytes_function);
  module.def("run_rank_function", &run_rank_function);
  module.def("serve_as_rank", &serve_as_python_rank);
  module.def("get_mpi_world_size", &get_mpi_world_size);
  module.def("add_warning", &add_warning);
  module.def("new_group", &new_group, WithoutGil());
  module.def("get_global_ranks", [](const ProcessGroupPtr& group) {
    return group->getDefaultBackend()->getBackendOptions()->global_ranks_in_group;
  });
  module.def("is_completed", [](c10d::Work& work) { return work.isCompleted(); }, WithoutGil());
}

}  // namespace shardcheck::python
