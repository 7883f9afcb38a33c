#include "launch/job/job_worker.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <thread>

namespace shardcheck::comm {
namespace {

using namespace std::chrono_literals;

/// A transport has no blocking receive. A process that expects a message spins for `spin_duration`,
/// and then polls at a tenth of its idle time, clamped to these bounds.
constexpr auto spin_duration = 300us;
constexpr std::chrono::nanoseconds min_poll_interval = 100us;
constexpr std::chrono::nanoseconds max_poll_interval = 2ms;

void reject_any_source(const RankRequest& request) {
  const auto* enqueue = std::get_if<EnqueueRequest>(&request);
  if (enqueue != nullptr && std::ranges::contains(enqueue->ops, any_source, &Op::peer)) {
    throw std::invalid_argument("The backend of a job does not support recvAnysource.");
  }
}

}  // namespace

/// Passes requests from the rank's thread to the message loop.
class JobWorker::RequestQueue {
 public:
  void push(RankRequest request) {
    {
      const std::lock_guard lock(mutex_);
      requests_.push_back(std::move(request));
    }
    not_empty_.notify_one();
  }

  std::vector<RankRequest> pop_all() {
    const std::lock_guard lock(mutex_);
    return std::exchange(requests_, {});
  }

  void wait_for(std::chrono::nanoseconds timeout) {
    std::unique_lock lock(mutex_);
    not_empty_.wait_for(lock, timeout, [&] { return !requests_.empty(); });
  }

 private:
  std::mutex mutex_;
  std::condition_variable not_empty_;
  std::vector<RankRequest> requests_;
};

JobWorker::JobWorker(MessageTransport& transport, std::unique_ptr<DataPath> data_path,
                     std::shared_ptr<const RankFunction> function)
    : transport_(transport),
      data_path_(std::move(data_path)),
      function_(std::move(function)),
      requests_(std::make_shared<RequestQueue>()) {}

JobWorker::~JobWorker() {
  if (run_.is_busy) {
    cancel_run({});
    thread_->abandon();
  }
}

void JobWorker::send_message(int destination, JobMessage message) {
  if (destination == transport_.get_rank()) {
    local_messages_.push_back(std::move(message));
  } else {
    transport_.send(destination, to_bytes(std::move(message)));
  }
}

void JobWorker::poll_messages(const RequestHandler& request_handler) {
  bool is_active = false;
  for (RankRequest& request : requests_->pop_all()) {
    forward_request(std::move(request));
    is_active = true;
  }
  if (auto received = try_receive_message()) {
    handle_message(received->first, std::move(received->second), request_handler);
    is_active = true;
  }
  if (is_active) {
    complete_pending_wait();
    last_activity_time_ = Clock::now();
  } else {
    back_off();
  }
  abandon_rank_after_deadline();
}

std::optional<std::pair<int, JobMessage>> JobWorker::try_receive_message() {
  if (!local_messages_.empty()) {
    JobMessage message = std::move(local_messages_.front());
    local_messages_.pop_front();
    return {{transport_.get_rank(), std::move(message)}};
  }
  if (const auto received = transport_.try_receive()) {
    return {{received->source, from_bytes<JobMessage>(received->bytes)}};
  }
  return std::nullopt;
}

void JobWorker::handle_message(int source, JobMessage message,
                               const RequestHandler& request_handler) {
  // A peer's data may arrive before the task does.
  if (message.run_id > run_.id) {
    run_ = {.id = message.run_id};
    data_path_->begin_run();
  }
  auto& body = message.body;
  if (auto* result = std::get_if<CallResult>(&body)) {
    driver_result_ = std::move(*result);
  } else if (std::holds_alternative<RestartCommand>(body)) {
    thread_.reset();
    data_path_->recreate_groups();
  } else if (message.run_id < run_.id) {
    return;
  } else if (auto* task = std::get_if<RankTask>(&body)) {
    start_task(std::move(*task));
  } else if (auto* chunk = std::get_if<DataChunk>(&body)) {
    data_path_->handle_chunk(std::move(*chunk));
  } else if (auto* reply = std::get_if<EngineReply>(&body)) {
    data_path_->handle_reply(std::move(*reply));
  } else if (const auto* command = std::get_if<CancelCommand>(&body)) {
    cancel_run(command->grace_period);
  } else if (request_handler) {
    request_handler(source, std::get<RankRequest>(std::move(body)));
  }
}

void JobWorker::cancel_run(std::chrono::milliseconds grace_period) {
  if (run_.is_busy) {
    thread_->cancel();
    run_.abandon_deadline = Clock::now() + grace_period;
  }
  data_path_->abort_groups();
}

void JobWorker::start_task(RankTask task) {
  if (!thread_ || thread_->is_unresponsive()) {
    thread_ = std::make_unique<RankThread>(
        function_,
        [requests = requests_](RankRequest request) {
          reject_any_source(request);
          requests->push(std::move(request));
        },
        data_path_->get_native_groups());
  }
  run_.is_busy = true;
  thread_->start_task(std::move(task));
}

void JobWorker::forward_request(RankRequest request) {
  for (DataChunk& chunk : data_path_->handle_request(request)) {
    const int destination = chunk.channel.group.members[chunk.channel.destination];
    send_message(destination, {run_.id, std::move(chunk)});
  }
  if (const auto* wait = std::get_if<WaitRequest>(&request)) {
    run_.pending_wait = *wait;
  } else if (std::holds_alternative<FinishRequest>(request)) {
    run_.is_busy = false;
    run_.pending_wait.reset();
  }
  send_message(0, {run_.id, std::move(request)});
}

void JobWorker::complete_pending_wait() {
  if (!run_.pending_wait) {
    return;
  }
  if (std::optional<EngineReply> reply = data_path_->try_complete_wait(*run_.pending_wait)) {
    run_.pending_wait.reset();
    thread_->send_reply(std::move(*reply));
  }
}

void JobWorker::abandon_rank_after_deadline() {
  if (run_.is_busy && run_.abandon_deadline && Clock::now() >= *run_.abandon_deadline) {
    thread_->abandon();
    thread_.reset();
    // The abandoned thread keeps the old queue, which is never read again.
    requests_ = std::make_shared<RequestQueue>();
    forward_request(FinishRequest{.status = RunStatus::timeout});
  }
}

void JobWorker::back_off() {
  const bool is_computing = run_.is_busy && !run_.pending_wait;
  const std::chrono::nanoseconds idle_time = Clock::now() - last_activity_time_;
  if (!is_computing && idle_time < spin_duration) {
    std::this_thread::yield();
  } else {
    requests_->wait_for(std::clamp(idle_time / 10, min_poll_interval, max_poll_interval));
  }
}

}  // namespace shardcheck::comm
