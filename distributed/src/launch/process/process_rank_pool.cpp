#include "launch/process/process_rank_pool.h"

#include "engine/scheduler.h"
#include "process_group/rank_runner.h"
#include "transport/serialization.h"

#include <shardcheck/distributed/devices.h>

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <format>
#include <list>
#include <stdexcept>
#include <utility>

namespace shardcheck::comm {
namespace {

using namespace std::chrono_literals;

/// How long the ranks of a failed run may take to unwind before they are killed.
constexpr auto unwind_timeout = 1s;
/// Keeps a short `RunOptions::timeout` from killing a rank while it transfers a large message.
constexpr std::chrono::milliseconds min_message_timeout = 1min;
/// Enough processes for every mesh of a full sweep, subgroups excepted.
constexpr size_t max_cpu_process_count = 64;
/// Each CUDA process holds a context, which takes hundreds of MB of GPU memory.
constexpr size_t max_cuda_process_count = 16;

[[noreturn]] void throw_fork_error(const char* reason) {
  throw std::invalid_argument(std::format(
      "Process ranks cannot be forked, because this process {}. Run the check before that, spawn "
      "the ranks with CheckOptions::fresh_ranks, use the threads backend if the code is "
      "thread-safe, or run under mpiexec.",
      reason));
}

/// Matches LibTorch's error text, because LibTorch has no query or exception type for this state.
bool is_autograd_fork_error(const RunResult& result) {
  return result.outcome == RunStatus::threw &&
         result.message.contains("autograd's threading in combination with fork");
}

/// Connects a rank in a child process to the scheduler in its parent.
class ProcessRankConnection final : public RankConnection, public ChildConnection {
 public:
  using ChildConnection::ChildConnection;

  void send(RankRequest request) override {
    const bool is_last = std::holds_alternative<FinishRequest>(request);
    // Other requests have no reply, so the parent can read them when it next wakes.
    const bool wakes_parent = is_last || std::holds_alternative<WaitRequest>(request);
    if (is_last) {
      flush_output();
    }
    send_message(std::move(request));
    if (wakes_parent) {
      notify_parent();
    }
  }

  EngineReply receive() override {
    ChildChannel& channel = get_channel();
    while (true) {
      // Reading the flag first ensures that a reply written before the cancellation is consumed.
      const bool is_cancelled = channel.is_cancelled;
      if (channel.to_child.is_readable()) {
        return receive_message<EngineReply>();
      }
      if (is_cancelled) {
        return {.cancelled = true};
      }
      channel.child_semaphore.wait();
    }
  }

  void abandon() override { _exit(EXIT_FAILURE); }
};

/// Returns `make_function()`, or a function that rethrows its exception.
RankFunction make_function_or_defer_error(const std::function<RankFunction()>& make_function) {
  try {
    return make_function();
  } catch (...) {
    return [error = std::current_exception()](const Rank&, const Payload&) -> Payload {
      std::rethrow_exception(error);
    };
  }
}

/// The parent's handle to a rank in a child process, which persists across runs.
class RankProcess : public ChildHandle {
 public:
  using ChildHandle::ChildHandle;

  /// Starts `task`. The rank is killed if it stalls inside one message for `timeout`, or for
  /// `min_message_timeout` if that is longer.
  void start_task(RankTask task, std::chrono::milliseconds timeout) {
    rank_ = task.rank;
    is_busy_ = true;
    message_timeout_ = std::max(timeout, min_message_timeout);
    get_channel().is_cancelled = false;
    send_message(std::move(task), message_timeout_);
  }

  void send_reply(EngineReply reply) { send_message(std::move(reply), message_timeout_); }

  /// Cancels the current wait and every later wait of this run.
  void cancel() {
    get_channel().is_cancelled = true;
    get_channel().child_semaphore.post();
  }

  /// Returns the next request without blocking. If the rank dies during a task, returns a
  /// `FinishRequest` with its exit status.
  std::optional<RankRequest> poll_request() {
    if (!is_busy_ || (is_alive() && !get_channel().to_parent.is_readable())) {
      return std::nullopt;
    }
    // Requests that a rank wrote before it died are returned before its death is.
    std::optional<RankRequest> request = receive_message<RankRequest>(message_timeout_);
    if (!request) {
      request = FinishRequest{.status = RunStatus::died,
                              .message = std::format("Rank {} {}.", rank_, format_exit_status()),
                              .failure_kind = get_failure_kind()};
    }
    is_busy_ = !std::holds_alternative<FinishRequest>(*request);
    return request;
  }

  bool is_busy() const { return is_busy_; }

 private:
  int rank_ = 0;
  bool is_busy_ = false;
  std::chrono::milliseconds message_timeout_{};
};

/// The processes that execute a run. They compute concurrently; the scheduler is in the parent.
class ProcessSet {
 public:
  explicit ProcessSet(const ProcessPoolOptions& options) : options_(options) {}
  ~ProcessSet() { kill_ranks(); }

  size_t size() const { return ranks_.size(); }

  RunResult run_tasks(std::vector<RankTask> tasks) {
    const RunOptions run_options = tasks.front().options;
    start_processes(tasks.size(), run_options.device);
    std::vector<bool> is_started(tasks.size());
    Scheduler scheduler(tasks.size(), run_options, SchedulingMode::concurrent,
                        PayloadMode::included, [&](int rank, EngineReply reply) {
                          if (is_started[rank]) {
                            ranks_[rank]->send_reply(std::move(reply));
                          } else {
                            is_started[rank] = true;
                            ranks_[rank]->start_task(std::move(tasks[rank]),
                                                     scheduler.get_timeout());
                          }
                        });
    scheduler.start_run();
    while (!scheduler.is_finished()) {
      if (!submit_requests(scheduler)) {
        semaphore_->wait_for(child_poll_interval);
        submit_requests(scheduler);
      }
      scheduler.check_deadline();
    }
    RunResult result = scheduler.take_result();
    if (result.outcome == RunStatus::died || result.outcome == RunStatus::timeout) {
      kill_ranks();
    } else if (result.outcome != RunStatus::completed) {
      unwind_ranks(scheduler);
    }
    if (is_autograd_fork_error(result)) {
      throw_fork_error("has run backward with a GPU visible");
    }
    return result;
  }

 private:
  void kill_ranks() {
    // Signaling all ranks before waiting for any lets them exit in parallel.
    std::ranges::for_each(ranks_, &RankProcess::kill);
    ranks_.clear();
  }

  /// Kills all ranks if one is dead or busy, since the others may hold state that its replacement
  /// would lack.
  void kill_ranks_unless_idle() {
    if (std::ranges::any_of(ranks_,
                            [](auto& rank) { return !rank->is_alive() || rank->is_busy(); })) {
      kill_ranks();
    }
  }

  void start_processes(size_t world_size, c10::DeviceType device) {
    kill_ranks_unless_idle();
    if (ranks_.size() >= world_size) {
      return;
    }
    if (!options_.calls_exec && device == c10::kCUDA && is_cuda_initialized()) {
      throw_fork_error("has initialized CUDA");
    }
    while (ranks_.size() < world_size) {
      ranks_.push_back(
          std::make_unique<RankProcess>(options_.entry_point, options_.fork_hooks, semaphore_));
    }
    // Startup time beyond this deadline counts against the run's timeout.
    const auto deadline = Scheduler::Clock::now() + child_startup_timeout;
    while (std::ranges::any_of(ranks_, &RankProcess::is_starting) &&
           Scheduler::Clock::now() < deadline) {
      semaphore_->wait_for(child_poll_interval);
    }
  }

  /// Submits at most one request per rank, so that no rank starves the others. Returns whether
  /// there was any.
  bool submit_requests(Scheduler& scheduler) {
    bool has_submitted = false;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (std::optional<RankRequest> request = ranks_[rank]->poll_request()) {
        scheduler.submit_request(rank, std::move(*request));
        has_submitted = true;
      }
    }
    return has_submitted;
  }

  void unwind_ranks(Scheduler& scheduler) {
    std::ranges::for_each(ranks_, &RankProcess::cancel);
    const auto deadline = Scheduler::Clock::now() + unwind_timeout;
    while (std::ranges::any_of(ranks_, &RankProcess::is_busy) &&
           Scheduler::Clock::now() < deadline) {
      if (!submit_requests(scheduler)) {
        semaphore_->wait_for(child_poll_interval);
      }
    }
    kill_ranks_unless_idle();
  }

  const ProcessPoolOptions& options_;
  SharedObject<SharedSemaphore> semaphore_;
  std::vector<std::unique_ptr<RankProcess>> ranks_;
};

/// A cache of process sets: one per (mesh, first_rank) with `pool_per_mesh`, otherwise one.
class ProcessRankPool final : public RankPoolBase {
 public:
  explicit ProcessRankPool(ProcessPoolOptions options) : options_(std::move(options)) {}

  RunResult run_tasks(std::vector<RankTask> tasks) override {
    check_serializable(tasks);
    const RankTask& task = tasks.front();
    const auto entry = std::ranges::find_if(cache_, [&](const CacheEntry& candidate) {
      return !options_.pool_per_mesh ||
             (candidate.mesh == task.mesh && candidate.first_rank == task.options.first_rank);
    });
    if (entry == cache_.end()) {
      cache_.push_front(
          {task.mesh, task.options.first_rank, std::make_unique<ProcessSet>(options_)});
    } else {
      cache_.splice(cache_.begin(), cache_, entry);
    }
    evict_entries(task.options.device == c10::kCUDA ? max_cuda_process_count
                                                    : max_cpu_process_count);
    return cache_.front().processes->run_tasks(std::move(tasks));
  }

  void restart() override { cache_.clear(); }

 private:
  struct CacheEntry {
    Mesh mesh;
    int first_rank;
    std::unique_ptr<ProcessSet> processes;
  };

  /// Evicts entries other than the first until the total is at most `max_process_count`. Subgroups,
  /// which a sweep rarely repeats, go first; then the least recently used.
  void evict_entries(size_t max_process_count) {
    size_t process_count = cache_.front().mesh.size();
    for (const bool is_subgroup : {false, true}) {
      cache_.remove_if([&](const CacheEntry& entry) {
        if (&entry == &cache_.front() || (entry.first_rank > 0) != is_subgroup) {
          return false;
        }
        const bool fits = process_count + entry.processes->size() <= max_process_count;
        process_count += fits ? entry.processes->size() : 0;
        return !fits;
      });
    }
  }

  ProcessPoolOptions options_;
  /// Most recently used first.
  std::list<CacheEntry> cache_;
};

}  // namespace

ChildEntryPoint make_fork_entry_point(std::function<RankFunction()> make_function) {
  return [make_function = std::move(make_function)](
             const SharedObject<ChildChannel>& channel,
             const SharedObject<SharedSemaphore>& parent_semaphore) {
    const RankFunction function =
        with_serializable_result(make_function_or_defer_error(make_function));
    ProcessRankConnection connection(*channel, *parent_semaphore);
    RankRunner runner(function, connection);
    while (true) {
      runner.run_task(connection.receive_message<RankTask>());
    }
  };
}

std::unique_ptr<RankPoolBase> create_process_pool(ProcessPoolOptions options) {
  return std::make_unique<ProcessRankPool>(std::move(options));
}

}  // namespace shardcheck::comm
