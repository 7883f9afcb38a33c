#pragma once

#include "launch/common/rank_pool_base.h"
#include "launch/process/child_channel.h"

#include <memory>

namespace shardcheck::comm {

struct ProcessPoolOptions {
  ChildEntryPoint entry_point;
  ForkHooks fork_hooks;
  /// See `LaunchOptions::pool_per_mesh`.
  bool pool_per_mesh = false;
  /// Whether `entry_point` executes a new program, which can use CUDA even if the parent has.
  bool calls_exec = false;
};

/// Returns an entry point that calls `make_function` once, and runs the parent's tasks with the
/// result until the process is killed. If `make_function` throws, every task fails with its error.
ChildEntryPoint make_fork_entry_point(std::function<RankFunction()> make_function);

/// Creates a pool that runs each rank in a child process.
std::unique_ptr<RankPoolBase> create_process_pool(ProcessPoolOptions options);

}  // namespace shardcheck::comm
