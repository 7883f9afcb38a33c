#pragma once

#include <shardcheck/edge_case.h>
#include <shardcheck/faults.h>
#include <shardcheck/internal/check_target.h>
#include <shardcheck/internal/cli.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardcheck::cli {

struct BuiltinTarget {
  /// The heading in `shardcheck list`: "implementations", "faults" or "layers".
  std::string category;
  std::string summary;
  CheckTargetPtr target;
  std::optional<Fault> fault;
};

/// Lists every built-in strategy, fault and layer.
std::vector<BuiltinTarget> list_builtin_targets();

/// Resolves `name` with `loader`, else as a plug-in, else as a built-in name in any letter case.
/// Throws std::invalid_argument if it is unknown.
CheckTargetPtr find_target(const std::string& name, const TargetLoader& loader);

/// Returns the built-in edge-case reports by name.
std::map<std::string, EdgeCase> load_builtin_reports();

/// Returns the built-in report called `name`, or else loads `name` as a file.
EdgeCase find_report(const std::string& name);

}  // namespace shardcheck::cli
