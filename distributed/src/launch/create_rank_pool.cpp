#include <shardcheck/distributed/create_rank_pool.h>
#include <shardcheck/distributed/run_ranks.h>
#include <shardcheck/internal/skip_kinds.h>

#include "launch/common/rank_pool_base.h"
#include "launch/process/process_rank_pool.h"
#include "transport/serialization.h"

#include <array>
#include <format>
#include <optional>
#include <stdexcept>
#include <utility>

namespace shardcheck {
namespace {

std::unique_ptr<RankPool> create_backend_pool(const LaunchOptions& options, RankFunction function) {
  using namespace comm;
  switch (options.backend) {
    case Backend::threads:
      return create_thread_pool(std::move(function));
    case Backend::processes:
      return create_process_pool({.entry_point = make_fork_entry_point(
                                      [function = std::move(function)] { return function; }),
                                  .fork_hooks = options.fork_hooks,
                                  .pool_per_mesh = options.pool_per_mesh});
    case Backend::spawn:
      if (!options.make_spawn_command) {
        throw std::invalid_argument(
            "The spawn backend needs a command that starts a rank. Set CheckOptions::fresh_ranks "
            "or LaunchOptions::make_spawn_command, or use the processes backend.");
      }
      return create_spawn_pool(options.make_spawn_command(), options.pool_per_mesh);
    case Backend::mpi:
      return create_job_pool(std::nullopt, std::move(function));
    case Backend::nccl:
      return create_job_pool(options.get_job ? options.get_job() : get_nccl_job(),
                             std::move(function));
    case Backend::gloo:
      if (!options.get_job) {
        throw std::invalid_argument(
            "The gloo backend needs a ProcessGroupGloo, which the C++ library cannot create "
            "because LibTorch does not ship Gloo's headers. Run under the Python package, as in "
            "`torchrun --nproc-per-node=N -m shardcheck run NAME --backend gloo`, or set "
            "LaunchOptions::get_job.");
      }
      return create_job_pool(options.get_job(), std::move(function));
  }
  throw std::invalid_argument(std::format("backend must be a Backend enumerator, got {}",
                                          std::to_underlying(options.backend)));
}

/// Applies the `LaunchOptions` that take effect at each run: the device, its requirements, and the
/// switch from fork to spawn.
class ConfiguredRankPool final : public RankPool {
 public:
  ConfiguredRankPool(const LaunchOptions& options, RankFunction function)
      : options_(options), pool_(create_backend_pool(options, std::move(function))) {}

  std::string run_as_coordinator(const std::function<std::string()>& driver) override {
    const auto run_driver = [&] {
      // This loads LibTorch's CUDA library, which must precede any backward pass in `driver`.
      find_skip_reason();
      return driver();
    };
    // A single-process `pool_` may be replaced while `driver` runs, so it must not be on the stack.
    return is_multi_process() ? pool_->run_as_coordinator(run_driver) : run_driver();
  }

  RunResult run(const Mesh& mesh, std::vector<Payload> inputs, const RunOptions& options) override {
    if (const auto reason = find_skip_reason()) {
      return {.outcome = RunStatus::skipped,
              .message = *reason,
              .failure_kind = unmet_requirement_kind};
    }
    // With a GPU visible, any backward pass initializes CUDA.
    if (options_.backend == Backend::processes && options_.make_spawn_command &&
        is_cuda_initialized()) {
      pool_ = comm::create_spawn_pool(options_.make_spawn_command(), options_.pool_per_mesh);
      options_.backend = Backend::spawn;
    }
    RunOptions run_options = options;
    if (options_.device) {
      run_options.device = *options_.device;
      run_options.allow_tf32 = options_.allow_tf32;
    }
    return pool_->run(mesh, std::move(inputs), run_options);
  }

  void restart() override { pool_->restart(); }
  bool is_multi_process() const override { return pool_->is_multi_process(); }

 private:
  std::optional<std::string> find_skip_reason() const {
    return options_.device == c10::kCUDA ? find_unmet_requirement(options_.gpu_requirements)
                                         : std::nullopt;
  }

  LaunchOptions options_;
  std::unique_ptr<RankPool> pool_;
};

}  // namespace

std::unique_ptr<RankPool> create_rank_pool(const LaunchOptions& options, RankFunction function) {
  return std::make_unique<ConfiguredRankPool>(options, std::move(function));
}

std::unique_ptr<RankPool> start_ranks(Backend backend, RankFunction function, ForkHooks hooks) {
  return create_rank_pool({.backend = backend, .fork_hooks = std::move(hooks)},
                          std::move(function));
}

std::unique_ptr<RankPool> start_ranks(RunningJob job, RankFunction function) {
  // Given `get_job`, gloo and nccl both use whichever c10d backend the job makes.
  return create_rank_pool(
      {.backend = Backend::gloo, .get_job = [job = std::move(job)] { return job; }},
      std::move(function));
}

std::unique_ptr<RankPool> start_fresh_ranks(SpawnCommand command) {
  return create_rank_pool(
      {.backend = Backend::spawn,
       .make_spawn_command = [command = std::move(command)] { return command; }},
      nullptr);
}

RunResult run_once(RankPool& pool, const Mesh& mesh, const RunOptions& options) {
  validate_mesh(mesh);
  std::optional<RunResult> local_result;
  const std::string serialized_result = pool.run_as_coordinator([&] {
    local_result = pool.run(mesh, std::vector<Payload>(mesh.size()), options);
    return pool.is_multi_process() ? comm::to_bytes(*local_result) : std::string();
  });
  return local_result ? std::move(*local_result) : comm::from_bytes<RunResult>(serialized_result);
}

std::string_view to_string(RunStatus status) {
  static constexpr std::array names = {"completed", "threw",   "died",   "deadlock",
                                       "misuse",    "timeout", "skipped"};
  return names.at(std::to_underlying(status));
}

}  // namespace shardcheck
