#pragma once

#include <shardcheck/distributed/run_ranks.h>

#include <functional>

namespace shardcheck {

/// Runs `body` on `world_size` thread ranks, so that GoogleTest records its failures.
inline RunResult run_on_threads(int world_size,
                                const std::function<void(const ProcessGroupPtr&)>& body) {
  return run_ranks(world_size, [&](const Rank& rank) { body(rank.group); }, Backend::threads);
}

}  // namespace shardcheck
