#pragma once

#include "engine/protocol.h"
#include "launch/common/rank_thread.h"
#include "launch/job/data_path.h"
#include "launch/job/messages.h"
#include "transport/message_transport.h"

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

namespace shardcheck::comm {

/// The message loop of one process of a job, for one call of `run_as_coordinator`. The rank
/// computes on another thread, so that the loop can always transfer messages and abandon a rank
/// that hangs.
///
/// Tensor data goes to the peers over the `DataPath`. Each operation's metadata goes to process 0,
/// whose scheduler decides the outcome.
class JobWorker {
 public:
  /// Receives every rank's requests on process 0.
  using RequestHandler = std::function<void(int rank, RankRequest request)>;

  JobWorker(MessageTransport& transport, std::unique_ptr<DataPath> data_path,
            std::shared_ptr<const RankFunction> function);
  ~JobWorker();

  void send_message(int destination, JobMessage message);
  /// Forwards the rank's requests and handles one message, or backs off if there are none.
  void poll_messages(const RequestHandler& request_handler = {});
  /// Returns the driver's result once process 0 has broadcast it.
  const std::optional<CallResult>& get_driver_result() const { return driver_result_; }
  MessageTransport& get_transport() const { return transport_; }

 private:
  using Clock = std::chrono::steady_clock;
  class RequestQueue;

  /// The local state of the latest run for which a message has arrived.
  struct RunState {
    int64_t id = 0;
    bool is_busy = false;
    std::optional<WaitRequest> pending_wait;
    std::optional<Clock::time_point> abandon_deadline;
  };

  /// Returns the next message and its source, without blocking.
  std::optional<std::pair<int, JobMessage>> try_receive_message();
  void handle_message(int source, JobMessage message, const RequestHandler& request_handler);
  void start_task(RankTask task);
  void cancel_run(std::chrono::milliseconds grace_period);
  void forward_request(RankRequest request);
  void complete_pending_wait();
  void abandon_rank_after_deadline();
  void back_off();

  MessageTransport& transport_;
  std::unique_ptr<DataPath> data_path_;
  std::shared_ptr<const RankFunction> function_;
  std::shared_ptr<RequestQueue> requests_;
  std::unique_ptr<RankThread> thread_;
  std::deque<JobMessage> local_messages_;
  RunState run_;
  std::optional<CallResult> driver_result_;
  Clock::time_point last_activity_time_ = Clock::now();
};

}  // namespace shardcheck::comm
