// Runs a check from a script, a test or the command line.

#include <shardcheck/internal/cli.h>
#include <shardcheck/internal/file_io.h>
#include <shardcheck/internal/test_runner.h>
#include <shardcheck/runner.h>

#include "launch.h"

#include <array>
#include <map>
#include <ranges>
#include <stdexcept>

namespace shardcheck::python {
namespace {

using PyCheckTarget = std::shared_ptr<CheckTarget>;

std::vector<std::string> to_json_list(const std::vector<Case>& cases) {
  return {std::from_range, cases | std::views::transform([](const Case& c) { return to_json(c); })};
}

CheckOptions make_python_options(py::object launcher, const std::optional<std::string>& backend,
                                 const std::optional<c10::Device>& device) {
  return {.backend = backend.transform(
              [](const std::string& name) { return parse_enum<Backend>(name, "backend"); }),
          .device = device.transform(&c10::Device::type),
          .report_untested_subgroups = true,
          .create_rank_pool = make_pool_factory(std::move(launcher))};
}

/// Returns the report as JSON and as text.
std::pair<std::string, std::string> run_check(
    const CheckTarget& target, const std::string& cases, CheckOptions options, bool shrink,
    const std::function<std::string(const std::optional<std::string>&)>& format_repro) {
  options.shrink = shrink;
  options.worker_count = 1;  // Thread ranks share the GIL.
  options.format_repro_command = [&](const std::optional<Case>& c) {
    return format_repro(c ? std::optional(to_text(*c)) : std::nullopt);
  };
  const Report report = check(target, parse_cases(cases), options);
  return {to_json(report), to_text(report)};
}

/// Returns the test's status and its text.
std::pair<std::string, std::string> run_test(const CheckTarget& target, const std::string& cases,
                                             const CheckOptions& options, const std::string& name,
                                             const std::string& command,
                                             const std::string& program) {
  static constexpr std::array statuses = {"passed", "failed", "skipped"};
  const TestResult result = check_as_test(
      target, parse_cases(cases), {.name = name, .command = command, .program = program}, options);
  return {statuses.at(result.status), result.text};
}

/// Runs the command. See `run_command` in _core.pyi for the parameters.
int run_python_command(const std::vector<std::string>& arguments, const py::object& load_target,
                       const py::object& make_gloo_job_getter,
                       const std::vector<std::string>& spawn_arguments) {
  std::map<const CheckTarget*, py::object> launcher_factories;
  const auto load_check_target = [&](const std::string& name) -> PyCheckTarget {
    const py::gil_scoped_acquire gil;
    const py::object result = load_target(name);
    if (result.is_none()) {
      return nullptr;
    }
    if (py::isinstance<py::str>(result)) {
      throw std::invalid_argument(result.cast<std::string>());
    }
    const auto [target, make_launcher] = result.cast<std::pair<PyCheckTarget, py::object>>();
    launcher_factories[target.get()] = make_launcher;
    return target;
  };
  const auto configure_check = [&](const CheckTarget& target, CheckOptions& options) {
    const py::gil_scoped_acquire gil;
    if (const auto entry = launcher_factories.find(&target); entry != launcher_factories.end()) {
      options.report_untested_subgroups = true;
      options.create_rank_pool = make_pool_factory(entry->second(!options.backend));
      return;
    }
    // A C++ target needs Python only to spawn this module and to create Gloo groups.
    options.fresh_ranks->arguments = spawn_arguments;
    options.fresh_ranks->use_fork_server = true;
    if (options.backend == Backend::gloo) {
      options.create_rank_pool = [&](LaunchOptions launch_options, RankFunction function) {
        {
          const py::gil_scoped_acquire factory_gil;
          launch_options.get_job = make_job_getter(
              make_gloo_job_getter(to_string(launch_options.device.value_or(c10::kCPU))));
        }
        return create_rank_pool(launch_options, std::move(function));
      };
    }
  };
  const py::gil_scoped_release no_gil;
  return run_command(arguments, load_check_target, configure_check);
}

}  // namespace

void bind_checks(py::module_& module) {
  py::class_<CheckOptions>(module, "CheckOptions").def(py::init(&make_python_options));
  py::class_<CheckTarget, PyCheckTarget>(module, "CheckTarget")
      .def(
          "make_rank_function",
          [](const CheckTarget& target) { return RankFunctionHandle{target.make_rank_function()}; })
      .def(
          "generate_sweep",
          [](const CheckTarget& target, const std::string& kind, uint64_t seed) {
            return to_json_list(
                target.get_case_space().generate_sweep(parse_enum<Sweep>(kind, "sweep"), seed));
          },
          WithoutGil())
      .def("check", &run_check, WithoutGil())
      .def("check_as_test", &run_test, WithoutGil());
  module.def("parse_case", [](const std::string& text) { return to_json(parse_case(text)); });
  module.def("load_report", [](const std::string& path) {
    const std::string text = read_text(path);
    try {
      const Report report = parse_report(text);
      return std::pair(to_json(report), to_text(report));
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument(path + ": " + error.what());
    }
  });
  module.def("to_key_value_args",
             [](const std::string& text) { return to_key_value_args(parse_case(text)); });
  module.def("load_cases", [](const std::string& path) { return to_json_list(load_cases(path)); });
  module.def("format_suggestion",
             [](const std::string& name, const std::vector<std::string>& candidates) {
               return format_suggestion(
                   name, std::vector<std::string_view>(candidates.begin(), candidates.end()));
             });
  module.def("run_command", &run_python_command);
  module.def("serve_builtin_target", [] { run_command({}); }, WithoutGil());
}

}  // namespace shardcheck::python
