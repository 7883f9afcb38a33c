#include <shardcheck/serialization.h>

#include "output.h"
#include "registry.h"
#include "subcommands.h"

#include <format>

namespace shardcheck::cli {
namespace {

Json make_listing() {
  Json json;
  for (const auto& [category, summary, target, fault] : list_builtin_targets()) {
    Json entry = {{"name", target->get_name()}, {"summary", summary}};
    if (fault) {
      entry["kind"] = fault->kind;
      entry["verdict"] = to_string(fault->verdict);
      entry["fixed_by"] = fault->fixed_by;
    }
    json[category].push_back(entry);
  }
  for (const auto& [name, report] : load_builtin_reports()) {
    json["reports"].push_back(
        {{"name", name}, {"summary", report.description}, {"source", report.source}});
  }
  return json;
}

}  // namespace

ExitStatus execute_list(const CommandLineOptions& arguments) {
  const Json json = make_listing();
  if (arguments.json) {
    print_json(json, 2);
    return all_passed;
  }
  for (const auto& [heading, entries] : json.items()) {
    size_t name_width = 0;
    for (const Json& entry : entries) {
      name_width = std::max(name_width, entry["name"].get<std::string>().size());
    }
    print_output(std::format("{}{}\n", heading == json.begin().key() ? "" : "\n", heading));
    for (const Json& entry : entries) {
      print_output(std::format("  {:<{}}  {}\n", entry["name"].get<std::string>(), name_width,
                               entry["summary"].get<std::string>()));
    }
  }
  return all_passed;
}

}  // namespace shardcheck::cli
