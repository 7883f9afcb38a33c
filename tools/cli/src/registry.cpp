#include "registry.h"

#include <shardcheck/plugin.h>
#include <shardcheck/serialization.h>
#include <shardcheck/strategies.h>
#include <shardcheck/strategies/builtin_layers.h>

#include <strings.h>

#include <format>
#include <stdexcept>

namespace shardcheck::cli {

std::vector<BuiltinTarget> list_builtin_targets() {
  std::vector<BuiltinTarget> targets;
  for (const Implementation& strategy : list_builtin_strategies()) {
    targets.push_back({"implementations", strategy.summary, make_check_target(strategy)});
  }
  for (const Fault& fault : list_faults()) {
    targets.push_back({"faults", fault.summary, fault.target, fault});
  }
  for (const Equivalence& layer : list_builtin_layers()) {
    targets.push_back({"layers", layer.summary, make_check_target(layer)});
  }
  return targets;
}

CheckTargetPtr find_target(const std::string& name, const TargetLoader& loader) {
  if (CheckTargetPtr loaded = loader ? loader(name) : nullptr) {
    return loaded;
  }
  if (name.contains(".so")) {
    return load_plugin(name);
  }
  const std::vector<BuiltinTarget> builtins = list_builtin_targets();
  std::vector<std::string_view> names;
  for (const BuiltinTarget& builtin : builtins) {
    if (strcasecmp(builtin.target->get_name().c_str(), name.c_str()) == 0) {
      return builtin.target;
    }
    names.push_back(builtin.target->get_name());
  }
  throw std::invalid_argument(
      std::format("unknown implementation '{}'{} `shardcheck list` shows all names", name,
                  format_suggestion(name, names)));
}

std::map<std::string, EdgeCase> load_builtin_reports() {
  const std::map<std::string, std::string_view> texts = {
#include "builtin_reports.inc"
  };
  std::map<std::string, EdgeCase> reports;
  for (const auto& [name, text] : texts) {
    reports[name] = parse_edge_case(text);
  }
  return reports;
}

EdgeCase find_report(const std::string& name) {
  const std::map<std::string, EdgeCase> reports = load_builtin_reports();
  std::vector<std::string_view> names;
  for (const auto& [report_name, report] : reports) {
    if (strcasecmp(report_name.c_str(), name.c_str()) == 0) {
      return report;
    }
    names.push_back(report_name);
  }
  if (name.find_first_of("./") == std::string::npos && !std::filesystem::exists(name)) {
    throw std::invalid_argument(
        std::format("unknown report '{}'{}", name, format_suggestion(name, names)));
  }
  return load_edge_case(name);
}

}  // namespace shardcheck::cli
