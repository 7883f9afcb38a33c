#pragma once

#include <shardcheck/case.h>

#include <string>
#include <vector>

namespace shardcheck::cli {

/// Returns whether `argument` has the form key=value and is not the path of an existing file.
bool is_key_value(const std::string& argument);

/// Parses the CASE `arguments`: at most one JSON file, and any key=value overrides.
std::vector<Case> parse_case_arguments(const std::vector<std::string>& arguments);

/// Parses the CASE `arguments`. Throws std::invalid_argument unless they give exactly one case.
Case parse_single_case(const std::vector<std::string>& arguments);

/// Quotes each of `arguments` for a POSIX shell, and concatenates them with a space before each.
std::string quote_arguments(const std::vector<std::string>& arguments);

}  // namespace shardcheck::cli
