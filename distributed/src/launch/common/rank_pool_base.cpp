#include "launch/common/rank_pool_base.h"

#include "launch/common/exit_guard.h"
#include "process_group/thread_generator.h"

#include <shardcheck/distributed/devices.h>
#include <shardcheck/internal/skip_kinds.h>

#include <format>
#include <stdexcept>
#include <utility>

namespace shardcheck::comm {

RankPoolBase::RankPoolBase() {
  enable_thread_generators();
  ExitGuard::install_handlers();
}

RunResult RankPoolBase::run(const Mesh& mesh, std::vector<Payload> inputs,
                            const RunOptions& options) {
  validate_mesh(mesh);
  if (std::ssize(inputs) != mesh.size()) {
    throw std::invalid_argument(std::format("inputs must have one payload per rank ({}), got {}",
                                            mesh.size(), inputs.size()));
  }
  if (options.first_rank < 0) {
    throw std::invalid_argument(
        std::format("RunOptions::first_rank must be >= 0, got {}", options.first_rank));
  }
  if (options.timeout.count() <= 0) {
    throw std::invalid_argument(
        std::format("RunOptions::timeout must be positive, got {} ms", options.timeout.count()));
  }
  if (const auto reason =
          options.device == c10::kCUDA ? find_unmet_requirement({}) : std::nullopt) {
    return {
        .outcome = RunStatus::skipped, .message = *reason, .failure_kind = unmet_requirement_kind};
  }
  std::vector<RankTask> tasks;
  tasks.reserve(inputs.size());
  for (Payload& input : inputs) {
    tasks.push_back({mesh, static_cast<int>(tasks.size()), options, std::move(input)});
  }
  const ExitGuard exit_guard;
  return run_tasks(std::move(tasks));
}

}  // namespace shardcheck::comm
