#include "engine/scheduler.h"
#include "launch/common/rank_pool_base.h"
#include "launch/common/rank_thread.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <system_error>
#include <utility>

namespace shardcheck::comm {
namespace {

/// Ranks run concurrently if their inputs total at least this size. Smaller runs are faster when
/// the ranks share one core.
constexpr size_t min_parallel_bytes = size_t{4} << 20;

SchedulingMode select_scheduling_mode(const std::vector<RankTask>& tasks) {
  size_t byte_count = 0;
  for (const RankTask& task : tasks) {
    for (const at::Tensor& tensor : task.payload.tensors) {
      byte_count += tensor.defined() ? tensor.numel() * tensor.itemsize() : 0;
    }
  }
  return byte_count < min_parallel_bytes ? SchedulingMode::serial : SchedulingMode::concurrent;
}

/// The rank threads and their current run. The rank that makes a request advances the scheduler
/// and wakes the next rank directly; the caller of `run_tasks` blocks until the run ends.
class ThreadGroup : public std::enable_shared_from_this<ThreadGroup> {
 public:
  explicit ThreadGroup(std::shared_ptr<const RankFunction> function)
      : function_(std::move(function)) {}

  RunResult run_tasks(std::vector<RankTask> tasks) {
    add_threads(tasks.size());
    const SchedulingMode mode = select_scheduling_mode(tasks);
    // Waking an idle core takes longer than the time slice of a small rank.
    const int core = mode == SchedulingMode::serial ? sched_getcpu() : RankThread::any_core;
    for (size_t rank = 0; rank < tasks.size(); ++rank) {
      threads_[rank]->set_cpu_affinity(core);
    }
    std::unique_lock lock(mutex_);
    tasks_ = std::move(tasks);
    states_.assign(tasks_.size(), State::not_started);
    scheduler_.emplace(
        tasks_.size(), tasks_[0].options, mode, PayloadMode::included,
        [this](int rank, EngineReply reply) { resume_rank(rank, std::move(reply)); });
    scheduler_->start_run();
    notifications_.clear();
    while (!scheduler_->is_finished()) {
      changed_.wait_until(lock, scheduler_->get_deadline());
      scheduler_->check_deadline();
    }
    RunResult result = scheduler_->take_result();
    if (result.outcome != RunStatus::completed) {
      unwind_ranks(lock, result.outcome == RunStatus::timeout ? result.rank : -1);
    }
    tasks_.clear();
    return result;
  }

  /// Returns whether a thread was abandoned, in which case this group cannot run again.
  bool has_abandoned_thread() const { return has_abandoned_thread_; }

  /// Joins the threads, each of which holds a reference to this object.
  void join_threads() { threads_.clear(); }

 private:
  enum class State { not_started, running, finished };

  void add_threads(int world_size) {
    for (int rank = threads_.size(); rank < world_size; ++rank) {
      try {
        threads_.push_back(std::make_unique<RankThread>(
            function_, [group = shared_from_this(), rank](RankRequest request) {
              group->handle_request(rank, std::move(request));
            }));
      } catch (const std::system_error& error) {
        throw std::system_error(error.code(),
                                "Cannot start a thread for a rank: out of memory or threads");
      }
    }
  }

  void resume_rank(int rank, EngineReply reply) {
    if (states_[rank] == State::not_started) {
      states_[rank] = State::running;
      notifications_.push_back(threads_[rank]->start_task(std::move(tasks_[rank])));
    } else {
      notifications_.push_back(threads_[rank]->send_reply(std::move(reply)));
    }
  }

  void handle_request(int rank, RankRequest request) {
    std::vector<RankThread::DeferredNotify> notify_after_unlock;
    std::unique_lock lock(mutex_);
    if (std::holds_alternative<FinishRequest>(request)) {
      states_[rank] = State::finished;
    }
    scheduler_->submit_request(rank, std::move(request));
    notify_after_unlock.swap(notifications_);
    if (scheduler_->is_finished()) {
      lock.unlock();
      changed_.notify_one();
    }
  }

  /// Cancels the ranks of a failed run one at a time. They may reference the caller's data, so each
  /// gets the full timeout to unwind, except `timed_out_rank`.
  void unwind_ranks(std::unique_lock<std::mutex>& lock, int timed_out_rank) {
    for (int rank = 0; rank < std::ssize(states_); ++rank) {
      if (states_[rank] != State::running) {
        continue;
      }
      threads_[rank]->cancel();
      const auto timeout =
          rank == timed_out_rank ? std::chrono::milliseconds(0) : scheduler_->get_timeout();
      if (!changed_.wait_for(lock, timeout, [&] { return states_[rank] == State::finished; })) {
        threads_[rank]->abandon();
        has_abandoned_thread_ = true;
      }
    }
    has_abandoned_thread_ |= std::ranges::any_of(threads_, &RankThread::is_unresponsive);
  }

  std::shared_ptr<const RankFunction> function_;
  std::vector<std::unique_ptr<RankThread>> threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Scheduler> scheduler_;
  std::vector<RankTask> tasks_;
  std::vector<State> states_;
  std::vector<RankThread::DeferredNotify> notifications_;
  bool has_abandoned_thread_ = false;
};

class ThreadRankPool final : public RankPoolBase {
 public:
  explicit ThreadRankPool(RankFunction function)
      : function_(std::make_shared<const RankFunction>(std::move(function))),
        group_(std::make_shared<ThreadGroup>(function_)) {}
  ~ThreadRankPool() override { group_->join_threads(); }

  RunResult run_tasks(std::vector<RankTask> tasks) override {
    RunResult result = group_->run_tasks(std::move(tasks));
    if (group_->has_abandoned_thread()) {
      restart();
    }
    return result;
  }

  void restart() override {
    group_->join_threads();
    group_ = std::make_shared<ThreadGroup>(function_);
  }

 private:
  std::shared_ptr<const RankFunction> function_;
  std::shared_ptr<ThreadGroup> group_;
};

}  // namespace

std::unique_ptr<RankPool> create_thread_pool(RankFunction function) {
  return std::make_unique<ThreadRankPool>(std::move(function));
}

}  // namespace shardcheck::comm
