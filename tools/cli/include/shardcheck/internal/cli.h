#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace shardcheck {

class CheckTarget;
struct CheckOptions;

/// Loads the target for an IMPL argument, or returns null if it does not handle `name`.
using TargetLoader = std::function<std::shared_ptr<const CheckTarget>(const std::string& name)>;

/// Adjusts `options` right before each check of `target`. `options.backend` and `options.device`
/// are set only if the command line has them.
using ConfigureCheck = std::function<void(const CheckTarget& target, CheckOptions& options)>;

/// Runs `shardcheck ARGUMENTS` and returns its exit status: 0 if all cases passed, 1 if a fault was
/// found, 2 for invalid input or if nothing was compared. `loader` takes precedence over plug-ins
/// and built-in names. In a spawned rank, it serves the target named by `SpawnCommand::setup` and
/// does not return.
int run_command(const std::vector<std::string>& arguments, const TargetLoader& loader = {},
                const ConfigureCheck& configure = {});

}  // namespace shardcheck
