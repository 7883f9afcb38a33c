#include "saved_test.h"

#include <shardcheck/internal/file_io.h>
#include <shardcheck/serialization.h>

#include "case_arguments.h"

#include <c10/util/ScopeExit.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <format>
#include <stdexcept>
#include <system_error>

namespace shardcheck::cli {
namespace {

/// Formats the shell command that runs the test of `edge_case`, which then writes its report to
/// `result_path`.
std::string format_test_command(const CommandLineOptions& arguments, const EdgeCase& edge_case,
                                const std::string& result_path) {
  std::string command = std::format("SHARDCHECK_REPORT={} SHARDCHECK_RESULT={}",
                                    shell_quote(std::filesystem::absolute(arguments.name).string()),
                                    shell_quote(result_path));
  if (!arguments.backend.empty()) {
    command += " SHARDCHECK_BACKEND=" + shell_quote(arguments.backend);
  }
  if (!arguments.device.empty()) {
    command += " SHARDCHECK_DEVICE=" + shell_quote(arguments.device);
  }
  const std::string program = std::filesystem::canonical(edge_case.program).string();
  if (program.ends_with(".py")) {
    return command + quote_arguments({"python3", "-m", "pytest", program + "::" + edge_case.test});
  }
  return command + quote_arguments({program, "--gtest_filter=" + edge_case.test});
}

/// Runs the shell `command`, and returns its stdout and stderr.
std::string capture_command_output(const std::string& command) {
  // NOLINTNEXTLINE(bugprone-command-processor): every argument is quoted.
  std::FILE* const stream = popen((command + " 2>&1").c_str(), "r");
  if (stream == nullptr) {
    throw std::system_error(errno, std::generic_category(), "the test cannot be started");
  }
  std::string output;
  for (int character = std::fgetc(stream); character != EOF; character = std::fgetc(stream)) {
    output += static_cast<char>(character);
  }
  pclose(stream);
  return output;
}

}  // namespace

bool is_saved_by_test(const EdgeCase& edge_case) {
  // A file target or a fault's name is unambiguous.
  return !edge_case.test.empty() && get_implementation_file(edge_case.implementation).empty() &&
         (!edge_case.program.empty() || !edge_case.implementation.starts_with("fault/"));
}

Report replay_saved_test(const CommandLineOptions& arguments, const EdgeCase& edge_case) {
  if (!std::filesystem::is_regular_file(edge_case.program)) {
    throw std::invalid_argument(std::format(
        "{}: program must be the GoogleTest executable or pytest file that contains {}, got '{}'; "
        "set it, or run that test with SHARDCHECK_REPORT={}",
        arguments.name, edge_case.test, edge_case.program, shell_quote(arguments.name)));
  }
  if (!arguments.html_path.empty()) {
    throw std::invalid_argument(std::format(
        "--html must be omitted for a report that a test saved, got '{}'", arguments.html_path));
  }
  std::string directory = (std::filesystem::temp_directory_path() / "shardcheck-XXXXXX").string();
  if (mkdtemp(directory.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), directory);
  }
  const auto directory_guard = c10::make_scope_exit([&] {
    std::error_code ignored_error;
    std::filesystem::remove_all(directory, ignored_error);
  });
  // The exit status is no evidence: a test that is skipped or does not exist may give 0.
  const std::string result_path = directory + "/report.json";
  const std::string output =
      capture_command_output(format_test_command(arguments, edge_case, result_path));
  if (!std::filesystem::exists(result_path)) {
    throw std::invalid_argument(std::format("{}: test {} did not check '{}'. Its output:\n{}",
                                            edge_case.program, edge_case.test,
                                            edge_case.implementation, output));
  }
  return parse_report(read_text(result_path));
}

}  // namespace shardcheck::cli
