// The subcommands that run an implementation.

#include <shardcheck/distributed/ranks.h>
#include <shardcheck/edge_case.h>
#include <shardcheck/serialization.h>

#include "case_arguments.h"
#include "output.h"
#include "registry.h"
#include "saved_test.h"
#include "subcommands.h"

#include <algorithm>
#include <cstdlib>
#include <format>
#include <print>
#include <stdexcept>

namespace shardcheck::cli {
namespace {

/// Returns the cases of `sweep` with the key=value `overrides`, except those that become invalid.
std::vector<Case> apply_overrides(const std::vector<Case>& sweep,
                                  const std::vector<std::string>& overrides,
                                  const CheckTarget& target) {
  std::vector<Case> valid_cases;
  std::string last_error;
  for (const Case& c : sweep) {
    try {
      const Case overridden = parse_cases(to_json(c), overrides)[0];
      target.get_case_space().validate_case(overridden);
      valid_cases.push_back(overridden);
    } catch (const std::invalid_argument& error) {
      last_error = error.what();
    }
  }
  if (valid_cases.empty()) {
    throw std::invalid_argument(last_error);
  }
  return valid_cases;
}

std::vector<Case> resolve_cases(const CommandLineOptions& arguments, const CheckTarget& target) {
  std::vector<Case> requested_cases;
  if (!arguments.case_.empty()) {
    requested_cases = parse_case_arguments(arguments.case_);
    if (arguments.sweep.empty()) {
      return requested_cases;
    }
  }
  const Sweep kind =
      arguments.sweep.empty() ? Sweep::quick : parse_enum<Sweep>(arguments.sweep, "--sweep");
  std::vector<Case> sweep = target.get_case_space().generate_sweep(kind, 0);
  if (requested_cases.size() == 1 && requested_cases[0].seq_lens.empty() &&
      requested_cases[0].streams.empty() && std::ranges::all_of(arguments.case_, is_key_value)) {
    return apply_overrides(sweep, arguments.case_, target);
  }
  sweep.insert(sweep.begin(), requested_cases.begin(), requested_cases.end());
  return sweep;
}

/// Returns the command that started this process's job, followed by a space, or "" without a job.
std::string format_launcher_prefix(std::optional<Backend> backend) {
  const char* const world_size = std::getenv("WORLD_SIZE");
  if (world_size != nullptr && std::getenv("TORCHELASTIC_RUN_ID") != nullptr) {
    // Only the Python package has the gloo backend.
    return std::format("torchrun --nproc-per-node={} {} ", world_size,
                       backend == Backend::gloo ? "-m" : "--no-python");
  }
  return get_mpi_world_size() > 1 ? std::format("mpiexec -n {} ", get_mpi_world_size()) : "";
}

/// Checks `target` on `cases` with the command line's options, a progress bar and --html.
Report check_with_arguments(const CommandLineOptions& arguments, const CheckTarget& target,
                            const std::vector<Case>& cases) {
  // A spawned rank executes this program again, and run_command looks the target up by name.
  CheckOptions options = {.fresh_ranks = SpawnCommand{{"/proc/self/exe"}, target.get_name()},
                          .shrink = !arguments.no_shrink};
  if (!arguments.backend.empty()) {
    options.backend = parse_enum<Backend>(arguments.backend, "--backend");
  }
  if (!arguments.device.empty()) {
    options.device = parse_enum<c10::DeviceType>(arguments.device, "--device");
  }
  options.format_repro_command = [&, backend = options.backend,
                                  device = options.device](const std::optional<Case>& c) {
    std::string command_line = format_run_command(target.get_name(), c);
    if (!c) {
      command_line += quote_arguments(arguments.case_);
      command_line += arguments.sweep.empty() ? "" : " --sweep " + arguments.sweep;
    }
    if (backend) {
      command_line += std::format(" --backend {}", to_string(*backend));
    }
    if (device) {
      command_line += std::format(" --device {}", to_string(*device));
    }
    return format_launcher_prefix(backend) + command_line;
  };
  const ProgressBar progress_bar;
  options.progress_callback = [&](int64_t done_count, int64_t total_count) {
    progress_bar.show_progress(done_count, total_count);
  };
  return run_with_html_report(arguments, [&](const PlotCallback& plot_callback) {
    options.plot_callback = plot_callback;
    if (arguments.configure) {
      arguments.configure(target, options);
    }
    return check(target, cases, options);
  });
}

}  // namespace

ExitStatus execute_run(const CommandLineOptions& arguments) {
  const CheckTargetPtr target = find_target(arguments.name, arguments.loader);
  const Report report = check_with_arguments(arguments, *target, resolve_cases(arguments, *target));
  const ExitStatus status = print_report(arguments, report);
  if (status == fault_found && !arguments.save_path.empty() && is_coordinator()) {
    save_edge_case(arguments.save_path, make_edge_case(report));
    std::print(stderr, "Saved; replay it with: shardcheck repro {}\n",
               shell_quote(arguments.save_path));
  }
  return status;
}

ExitStatus execute_repro(const CommandLineOptions& arguments) {
  const EdgeCase edge_case = find_report(arguments.name);
  CommandLineOptions replay_arguments = arguments;
  replay_arguments.no_shrink = true;
  const auto replay_case = [&](const std::string& name) {
    Report report = check_with_arguments(replay_arguments, *find_target(name, arguments.loader),
                                         {edge_case.case_});
    report.not_tried.clear();  // A single case leaves nearly every feature untested.
    return report;
  };
  Report fault_report = is_saved_by_test(edge_case) ? replay_saved_test(arguments, edge_case)
                                                    : replay_case(edge_case.implementation);
  fault_report.not_tried.clear();
  replay_arguments.html_path.clear();  // The HTML report shows the fault, not the fix.
  const auto fix_report =
      edge_case.fixed_by.empty() ? std::nullopt : std::optional(replay_case(edge_case.fixed_by));
  const bool is_fault_reproduced = is_reproduced(edge_case, fault_report);
  const bool is_expected_outcome = is_fault_reproduced && (!fix_report || fix_report->ok());

  if (arguments.json) {
    Json json = Json::parse(to_json(fault_report));
    json["expected"] = to_string(edge_case.expected);
    json["reproduced"] = is_expected_outcome;
    json["fixed"] = fix_report ? Json::parse(to_json(*fix_report)) : Json();
    print_json(json, 2);
  } else {
    for (const std::string& line : {edge_case.description, edge_case.source}) {
      print_output(line.empty() ? "" : line + "\n");
    }
    print_output("\n" + to_text(fault_report, should_use_color()));
    print_output(fix_report ? "\n" + to_text(*fix_report, should_use_color()) : "");
    print_output(std::format("\n{}: the report expects {} to give {}{}.\n",
                             is_expected_outcome ? "Reproduced" : "Not reproduced",
                             edge_case.implementation, format_expected_outcome(edge_case),
                             fix_report ? std::format(" and {} to pass", edge_case.fixed_by) : ""));
  }
  if (is_expected_outcome) {
    return all_passed;
  }
  const bool is_fix_skipped = is_fault_reproduced && fix_report && !is_failure(fix_report->verdict);
  return fault_report.verdict == Verdict::skipped || is_fix_skipped ? no_result : fault_found;
}

}  // namespace shardcheck::cli
