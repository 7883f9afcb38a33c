#include "cuda/driver_api.h"
#include "engine/scheduler.h"
#include "launch/common/rank_pool_base.h"
#include "launch/job/job_worker.h"

#include <shardcheck/internal/skip_kinds.h>

#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <array>
#include <cstdlib>
#include <format>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace shardcheck::comm {
namespace {

/// Lets several processes of `job` share a GPU. NCCL rejects two ranks with the same host and GPU,
/// so every process but the first on a GPU sets a distinct NCCL_HOSTID and is reached through a
/// socket. Every process must call this before it creates a communicator.
void allow_shared_gpu(const RunningJob& job) {
  static std::once_flag once;
  std::call_once(once, [&] {
    const CudaDriverApi driver(CudaDriverApi::if_installed);
    int device = 0;
    std::array<uint8_t, 16> uuid = {};
    if (!driver.call_function("cuInit", 0U) ||
        !driver.call_function("cuDeviceGet", &device, int{job.device.index()}) ||
        !driver.call_function("cuDeviceGetUuid_v2", uuid.data(), device)) {
      return;  // The run is skipped later, or reports the CUDA error.
    }
    std::string gpu_key = "shardcheck-gpu-";
    for (const uint8_t byte : uuid) {
      gpu_key += std::format("{:02x}", byte);
    }
    if (job.store->add(gpu_key, 1) > 1) {
      setenv("NCCL_HOSTID", std::format("{}-{}", gpu_key, job.rank).c_str(), /*overwrite=*/0);
    }
  });
}

/// Returns `store` under an unused prefix. The n-th call of every process gets the same prefix.
RunningJob::Store make_unique_prefix_store(const RunningJob::Store& store, int rank) {
  const int64_t sequence = store->add(std::format("shardcheck/prefix_count/{}", rank), 1);
  return c10::make_intrusive<c10d::PrefixStore>(std::format("shardcheck/{}", sequence), store);
}

class JobRankPool final : public RankPoolBase {
 public:
  JobRankPool(std::optional<RunningJob> job, RankFunction function)
      : job_(std::move(job)),
        function_(
            std::make_shared<const RankFunction>(with_serializable_result(std::move(function)))) {}

  bool is_multi_process() const override { return true; }

  std::string run_as_coordinator(const std::function<std::string()>& driver) override {
    std::unique_ptr<MessageTransport> transport;
    if (job_) {
      RunningJob job = *job_;
      job.store = make_unique_prefix_store(job.store, job.rank);
      transport = open_store_transport(job.store, job.rank, job.size);
      worker_.emplace(*transport, create_native_data_path(std::move(job)), function_);
    } else {
      transport = open_mpi_transport();
      worker_.emplace(*transport, create_direct_exchange(), function_);
    }
    const auto worker_guard = c10::make_scope_exit([&] { worker_.reset(); });
    if (transport->get_rank() == 0) {
      broadcast_message({.body = capture_result(driver)});
    }
    while (!worker_->get_driver_result()) {
      worker_->poll_messages();
    }
    CallResult result = *worker_->get_driver_result();
    worker_.reset();
    transport->close();
    return unwrap_result(std::move(result));
  }

  void restart() override {
    // Ranks exist only inside `run_as_coordinator`.
    if (worker_) {
      broadcast_message({.body = RestartCommand()});
    }
  }

  RunResult run_tasks(std::vector<RankTask> tasks) override {
    if (!worker_) {
      throw std::logic_error("A job's RankPool::run must be called inside run_as_coordinator");
    }
    check_serializable(tasks);
    if (std::ssize(tasks) > get_process_count()) {
      const bool is_launched = get_process_count() > 1;
      return {.outcome = RunStatus::skipped,
              .message = std::format("needs {} ranks, and the job has {}{}", tasks.size(),
                                     get_process_count(),
                                     is_launched ? "" : "; start it with mpiexec or torchrun"),
              .failure_kind = is_launched ? small_job_kind : ""};
    }
    RunResult result = schedule_tasks(std::move(tasks));
    if (job_ && result.outcome != RunStatus::completed) {
      restart();
    }
    return result;
  }

 private:
  int get_process_count() const { return worker_->get_transport().get_world_size(); }

  void broadcast_message(const JobMessage& message) {
    for (int process = 0; process < get_process_count(); ++process) {
      worker_->send_message(process, message);
    }
  }

  RunResult schedule_tasks(std::vector<RankTask> tasks) {
    const int64_t run_id = ++run_count_;
    const int world_size = tasks.size();
    std::vector<bool> is_started(world_size);
    const auto resume_rank = [&](int rank, EngineReply reply) {
      if (is_started[rank]) {
        worker_->send_message(rank, {run_id, std::move(reply)});
      } else {
        is_started[rank] = true;
        worker_->send_message(rank, {run_id, std::move(tasks[rank])});
      }
    };
    const auto mode = job_ ? SchedulingMode::unordered : SchedulingMode::concurrent;
    Scheduler scheduler(world_size, tasks.front().options, mode, PayloadMode::omitted, resume_rank);
    int busy_count = world_size;
    const JobWorker::RequestHandler submit_request = [&](int rank, RankRequest request) {
      busy_count -= std::holds_alternative<FinishRequest>(request) ? 1 : 0;
      scheduler.submit_request(rank, std::move(request));
    };
    scheduler.start_run();
    while (!scheduler.is_finished()) {
      worker_->poll_messages(submit_request);
      scheduler.check_deadline();
    }
    RunResult result = scheduler.take_result();
    // Processes outside the mesh are cancelled too: they share native groups from earlier runs.
    const int cancel_count = result.outcome == RunStatus::completed ? 0 : get_process_count();
    for (int rank = 0; rank < cancel_count; ++rank) {
      // On a native backend, any rank may be blocked in an operation with the one that timed out.
      const bool may_hang = result.outcome == RunStatus::timeout && (job_ || rank == result.rank);
      const auto grace_period = may_hang ? std::chrono::seconds(0) : scheduler.get_timeout();
      worker_->send_message(rank, {run_id, CancelCommand{grace_period}});
    }
    // MPI makes no progress while the driver computes, so all sends must complete first.
    while (busy_count > 0 || !worker_->get_transport().are_sends_complete()) {
      worker_->poll_messages(submit_request);
    }
    return result;
  }

  std::optional<RunningJob> job_;
  std::shared_ptr<const RankFunction> function_;
  std::optional<JobWorker> worker_;
  int64_t run_count_ = 0;
};

}  // namespace

std::unique_ptr<RankPool> create_job_pool(std::optional<RunningJob> job, RankFunction function) {
  if (job && (!job->store || !job->make_backend)) {
    throw std::invalid_argument(
        std::format("RunningJob::{} must be set, got null", job->store ? "make_backend" : "store"));
  }
  if (job && (job->rank < 0 || job->rank >= job->size)) {
    throw std::invalid_argument(
        std::format("RunningJob::rank must be in [0, {}), got {}", job->size, job->rank));
  }
  if (job && job->device.is_cuda()) {
    allow_shared_gpu(*job);
  }
  return std::make_unique<JobRankPool>(std::move(job), std::move(function));
}

}  // namespace shardcheck::comm
