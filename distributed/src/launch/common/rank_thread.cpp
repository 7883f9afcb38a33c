#include "launch/common/rank_thread.h"

#include "process_group/rank_runner.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <utility>

namespace shardcheck::comm {

constexpr sched_param default_sched_param = {};

class RankThread::Mailbox final : public RankConnection,
                                  public std::enable_shared_from_this<Mailbox> {
 public:
  explicit Mailbox(std::function<void(RankRequest)> on_request)
      : on_request_(std::move(on_request)) {
    sem_init(&changed_, /*pshared=*/0, 0);
  }
  ~Mailbox() override { sem_destroy(&changed_); }

  void send(RankRequest request) override { on_request_(std::move(request)); }

  EngineReply receive() override {
    const auto lock = wait_until([&] { return reply || cancelled; });
    return cancelled ? EngineReply{.cancelled = true} : *std::exchange(reply, std::nullopt);
  }

  void abandon() override {
    is_unresponsive = true;
    send(FinishRequest{.status = RunStatus::misuse,
                       .message = "A rank ignored the failure of its run."});
    while (true) {
      pause();
    }
  }

  /// Blocks until the next task arrives. Returns nullopt when the thread must exit.
  std::optional<RankTask> wait_for_task() {
    const auto lock = wait_until([&] { return task || closed; });
    return std::exchange(task, std::nullopt);
  }

  /// Calls `mutate` under the lock. Destroying the result wakes the rank.
  template <typename Mutation>
  DeferredNotify update_state(const Mutation& mutate) {
    const std::lock_guard lock(mutex_);
    mutate();
    return {nullptr, [self = shared_from_this()](void*) { sem_post(&self->changed_); }};
  }

  std::optional<RankTask> task;
  std::optional<EngineReply> reply;
  bool cancelled = false;
  bool closed = false;
  std::atomic<bool> is_unresponsive = false;

 private:
  template <typename Condition>
  std::unique_lock<std::mutex> wait_until(const Condition& condition) {
    std::unique_lock lock(mutex_);
    while (!condition()) {
      lock.unlock();
      sem_wait(&changed_);
      lock.lock();
    }
    return lock;
  }

  std::function<void(RankRequest)> on_request_;
  std::mutex mutex_;
  /// A condition variable would make a second system call for each time slice.
  sem_t changed_;
};

RankThread::RankThread(std::shared_ptr<const RankFunction> function,
                       std::function<void(RankRequest)> on_request,
                       std::shared_ptr<NativeGroupCache> native_groups)
    : mailbox_(std::make_shared<Mailbox>(std::move(on_request))),
      thread_([function = std::move(function), mailbox = mailbox_,
               native_groups = std::move(native_groups)] {
        // A rank that wakes the next one is about to block, and must not be preempted first.
        pthread_setschedparam(pthread_self(), SCHED_BATCH, &default_sched_param);
        RankRunner runner(*function, *mailbox, native_groups);
        while (const std::optional<RankTask> task = mailbox->wait_for_task()) {
          runner.run_task(*task);
        }
      }) {
  sched_getaffinity(0, sizeof(initial_affinity_), &initial_affinity_);
}

RankThread::~RankThread() {
  mailbox_->update_state([&] { mailbox_->closed = true; });
  if (is_unresponsive()) {
    abandon();
  }
  if (thread_.joinable()) {
    thread_.join();
  }
}

RankThread::DeferredNotify RankThread::start_task(RankTask task) {
  return mailbox_->update_state([&] {
    mailbox_->task = std::move(task);
    mailbox_->reply.reset();
    mailbox_->cancelled = false;
  });
}

RankThread::DeferredNotify RankThread::send_reply(EngineReply reply) {
  return mailbox_->update_state([&] { mailbox_->reply = std::move(reply); });
}

void RankThread::cancel() {
  mailbox_->update_state([&] { mailbox_->cancelled = true; });
}

void RankThread::set_cpu_affinity(int core) {
  if (std::exchange(core_, core) == core) {
    return;
  }
  cpu_set_t cores = initial_affinity_;
  if (core != any_core) {
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
  }
  pthread_setaffinity_np(thread_.native_handle(), sizeof(cores), &cores);
}

void RankThread::abandon() {
  if (thread_.joinable()) {
    cancel();
    pthread_setschedparam(thread_.native_handle(), SCHED_IDLE, &default_sched_param);
    thread_.detach();
  }
}

bool RankThread::is_unresponsive() const {
  return mailbox_->is_unresponsive;
}

}  // namespace shardcheck::comm
