#pragma once

#include <shardcheck/distributed/mesh.h>
#include <shardcheck/distributed/rank.h>
#include <shardcheck/distributed/ranks.h>
#include <shardcheck/distributed/run.h>

#include <ATen/core/Tensor.h>

#include <string_view>
#include <type_traits>
#include <vector>

namespace shardcheck {

/// Calls `function(rank)` and converts its result (void, a tensor, a vector of tensors or a
/// Payload) to a Payload.
template <typename Function>
Payload invoke_to_payload(const Function& function, const Rank& rank) {
  using Result = std::decay_t<std::invoke_result_t<const Function&, const Rank&>>;
  if constexpr (std::is_void_v<Result>) {
    function(rank);
    return {};
  } else if constexpr (std::is_same_v<Result, Payload>) {
    return function(rank);
  } else {
    return {.tensors = std::vector<at::Tensor>{function(rank)}};
  }
}

/// Runs `pool` once on `mesh` with empty inputs. In a multi-process job, every process must call it
/// and gets the full result.
RunResult run_once(RankPool& pool, const Mesh& mesh, const RunOptions& options = {});

/// Runs `function` on each rank of a new mesh. For many runs, reuse a pool from `start_ranks`.
///
///     RunResult run = run_ranks(4, [](const Rank& rank) {
///       std::vector<at::Tensor> x = {at::ones({3})};
///       rank.group->allreduce(x)->wait();
///       return x[0];
///     });  // run.results[2].tensors[0] is {4, 4, 4}
template <typename Function>
RunResult run_ranks(const Mesh& mesh, Function function, Backend backend = Backend::processes,
                    const RunOptions& options = {}) {
  const auto pool = start_ranks(backend, [function](const Rank& rank, const Payload&) {
    return invoke_to_payload(function, rank);
  });
  return run_once(*pool, mesh, options);
}

/// Returns the enumerator's name, such as "completed".
std::string_view to_string(RunStatus status);

}  // namespace shardcheck
