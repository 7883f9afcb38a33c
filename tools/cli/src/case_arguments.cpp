#include "case_arguments.h"

#include <shardcheck/internal/file_io.h>
#include <shardcheck/serialization.h>

#include <format>
#include <stdexcept>

namespace shardcheck::cli {

bool is_key_value(const std::string& argument) {
  std::error_code ignored_error;
  return argument.contains('=') && !std::filesystem::exists(argument, ignored_error);
}

std::vector<Case> parse_case_arguments(const std::vector<std::string>& arguments) {
  std::vector<std::string> files;
  std::vector<std::string> overrides;
  for (const std::string& argument : arguments) {
    (is_key_value(argument) ? overrides : files).push_back(argument);
  }
  if (files.size() > 1) {
    throw std::invalid_argument(std::format(
        "CASE must have at most one file besides key=value arguments, got '{}' and '{}'", files[0],
        files[1]));
  }
  return files.empty() ? parse_cases("{}", overrides) : load_cases(files[0], overrides);
}

Case parse_single_case(const std::vector<std::string>& arguments) {
  const std::vector<Case> cases = parse_case_arguments(arguments);
  if (cases.size() != 1) {
    throw std::invalid_argument(
        std::format("CASE must be exactly one case for this command, got {}", cases.size()));
  }
  return cases[0];
}

std::string quote_arguments(const std::vector<std::string>& arguments) {
  std::string text;
  for (const std::string& argument : arguments) {
    text += " " + shell_quote(argument);
  }
  return text;
}

}  // namespace shardcheck::cli
