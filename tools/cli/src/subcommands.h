#pragma once

// Each execute_* function implements one subcommand, and throws std::invalid_argument for
// invalid input.

#include <shardcheck/internal/cli.h>

#include <string>
#include <vector>

namespace shardcheck::cli {

enum ExitStatus { all_passed = 0, fault_found = 1, no_result = 2 };

/// The parsed command line. An absent option is empty.
struct CommandLineOptions {
  /// The IMPL argument, or the REPORT argument of `repro`.
  std::string name;
  /// A JSON file, `key=value` arguments, or both.
  std::vector<std::string> case_;
  std::string sweep;
  std::string backend;
  std::string device;
  std::string save_path;
  std::string html_path;
  /// A JSON file, JSON, or `key=value` arguments in one string.
  std::string contract;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  /// The file or directory of `-o`.
  std::string output_path;
  std::string storage_dtype;
  bool per_rank = false;
  bool no_shrink = false;
  bool json = false;
  TargetLoader loader;
  ConfigureCheck configure;
};

ExitStatus execute_run(const CommandLineOptions& arguments);
ExitStatus execute_repro(const CommandLineOptions& arguments);
ExitStatus execute_list(const CommandLineOptions& arguments);
ExitStatus execute_plan(const CommandLineOptions& arguments);
ExitStatus execute_inputs(const CommandLineOptions& arguments);
ExitStatus execute_reference(const CommandLineOptions& arguments);
ExitStatus execute_compare(const CommandLineOptions& arguments);

}  // namespace shardcheck::cli
