#pragma once

#include <shardcheck/distributed/ranks.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace shardcheck {

/// How to start ranks from a new program, for when this process cannot be forked, such as after it
/// has initialized CUDA.
struct SpawnCommand {
  /// The program, looked up in PATH, and its arguments. It must call `serve_as_rank`.
  std::vector<std::string> arguments;
  /// Arbitrary bytes that `serve_as_rank` passes to `make_function`.
  std::string setup;
  /// Starts the program once and forks each rank from it inside `serve_as_rank`, which saves its
  /// startup time and memory. If it has initialized CUDA by then, it is started once per rank.
  bool use_fork_server = false;
};

/// Creates a `Backend::spawn` pool whose ranks `command` starts. Startup time does not count
/// against `RunOptions::timeout`. Throws std::invalid_argument if `command.arguments` is empty.
std::unique_ptr<RankPool> start_fresh_ranks(SpawnCommand command);

/// Returns whether a `SpawnCommand` started this process.
bool is_spawned_rank();

/// Executes the parent's runs with `make_function(setup)`, until the parent kills this process.
/// Each rank calls `make_function` once; if that throws, every run fails with the error. A fork
/// server calls `fork_hooks` around its forks. Throws std::logic_error unless `is_spawned_rank()`.
[[noreturn]] void serve_as_rank(
    const std::function<RankFunction(const std::string& setup)>& make_function,
    const ForkHooks& fork_hooks = {});

}  // namespace shardcheck
