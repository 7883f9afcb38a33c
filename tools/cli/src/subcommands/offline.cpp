// The subcommands that read and write tensor files.

#include <shardcheck/internal/file_io.h>
#include <shardcheck/internal/join.h>
#include <shardcheck/internal/tensor_files.h>
#include <shardcheck/serialization.h>

#include "case_arguments.h"
#include "output.h"
#include "subcommands.h"

#include <format>

namespace shardcheck::cli {
namespace {

Contract parse_contract_argument(const std::string& argument) {
  const bool is_inline = argument.empty() || argument.starts_with('{') || is_key_value(argument);
  return is_inline ? parse_contract(argument) : load_contract(argument);
}

Paths to_paths(const std::vector<std::string>& names) {
  return {names.begin(), names.end()};
}

Case resolve_case_arguments(const CommandLineOptions& arguments, const Contract& contract) {
  parse_single_case(arguments.case_);  // Rejects invalid arguments before any tensor file is read.
  CaseArguments case_arguments;
  for (const std::string& argument : arguments.case_) {
    if (is_key_value(argument)) {
      case_arguments.overrides.push_back(argument);
    } else {
      case_arguments.case_file = argument;
    }
  }
  return resolve_file_case(case_arguments, contract, to_paths(arguments.inputs),
                           to_paths(arguments.outputs));
}

void print_written_paths(const CommandLineOptions& arguments, const Paths& paths) {
  const std::vector<std::string> names(paths.begin(), paths.end());
  if (arguments.json) {
    print_json({{"files", names}}, 2);
  } else {
    print_output(join(names, "\n") + "\n");
  }
}

std::string format_compare_command(const CommandLineOptions& arguments) {
  const std::string contract_option =
      arguments.contract.empty() ? "" : " --contract " + shell_quote(arguments.contract);
  return std::format("shardcheck compare{}{} --inputs{} --outputs{}",
                     quote_arguments(arguments.case_), contract_option,
                     quote_arguments(arguments.inputs), quote_arguments(arguments.outputs));
}

}  // namespace

ExitStatus execute_inputs(const CommandLineOptions& arguments) {
  SaveOptions options = {.per_rank = arguments.per_rank};
  if (!arguments.storage_dtype.empty()) {
    options.storage_dtype = parse_enum<at::ScalarType>(arguments.storage_dtype, "--store-as");
  }
  print_written_paths(arguments, save_inputs(parse_single_case(arguments.case_),
                                             parse_contract_argument(arguments.contract),
                                             arguments.output_path, options));
  return all_passed;
}

ExitStatus execute_reference(const CommandLineOptions& arguments) {
  const Contract contract = parse_contract_argument(arguments.contract);
  save_reference(resolve_case_arguments(arguments, contract), contract, to_paths(arguments.inputs),
                 arguments.output_path);
  print_written_paths(arguments, {arguments.output_path});
  return all_passed;
}

ExitStatus execute_compare(const CommandLineOptions& arguments) {
  const Contract contract = parse_contract_argument(arguments.contract);
  const Case c = resolve_case_arguments(arguments, contract);
  const ShardingPlan plan = make_offline_plan(c, contract);
  const std::vector<RecordedRun> recordings =
      load_recordings(plan, contract, to_paths(arguments.inputs), to_paths(arguments.outputs));
  const auto run_comparison = [&](const PlotCallback& plot_callback) {
    Report report = shardcheck::compare_recordings(plan, contract, recordings, plot_callback);
    report.name = arguments.outputs[0];
    for (Failure& failure : report.failures) {
      failure.case_ = c;
      failure.repro = format_compare_command(arguments);
    }
    return report;
  };
  return print_report(arguments, run_with_html_report(arguments, run_comparison));
}

}  // namespace shardcheck::cli
