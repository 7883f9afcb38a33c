#pragma once

#include "engine/engine.h"
#include "engine/protocol.h"

#include <shardcheck/distributed/run.h>

#include <chrono>
#include <deque>
#include <functional>
#include <list>
#include <optional>
#include <random>
#include <vector>

namespace shardcheck::comm {

enum class SchedulingMode {
  serial,      ///< Resumes a rank at the start of its time slice, so one computes at a time.
  concurrent,  ///< Resumes a rank once it is unblocked; its requests wait for its time slice.
  /// Has no time slices, and so no deterministic trace. For ranks that may block each other outside
  /// the engine.
  unordered,
};

/// Schedules one run: passes the ranks' requests to a MatchingEngine in an order that depends only
/// on the seed, not on arrival time. The trace and the first failure are therefore deterministic,
/// except in `unordered` mode. A rank's time slice lasts until it waits or finishes. Never blocks,
/// and is not thread-safe.
class Scheduler {
 public:
  using Clock = std::chrono::steady_clock;
  /// Resumes `rank`; the first call for a rank starts it. Must not reenter the scheduler.
  using ResumeCallback = std::function<void(int rank, EngineReply reply)>;

  Scheduler(int world_size, const RunOptions& options, SchedulingMode mode,
            PayloadMode payload_mode, ResumeCallback resume);

  void start_run();
  void submit_request(int rank, RankRequest request);

  std::chrono::milliseconds get_timeout() const;
  /// Returns the time at which the current rank times out unless it sends a request.
  Clock::time_point get_deadline() const { return last_progress_ + get_timeout(); }
  /// Fails the run with a timeout if the deadline has passed.
  void check_deadline();

  bool is_finished() const { return is_finished_; }
  RunResult take_result();

 private:
  struct RankState {
    std::list<RankRequest> pending_requests;
    /// The engine's group id and this rank's group rank, for each joined group.
    std::vector<std::pair<int, int>> groups;
    std::optional<WaitRequest> wait;
    /// Ids of the completed work items that have not been reported to the rank.
    std::vector<int> completed_ids;
    EngineReply deferred_reply;
    /// The work id of the rank's most recent request, or -1.
    int last_work_id = -1;
  };

  void handle_request(JoinGroupRequest request);
  void handle_request(EnqueueRequest request);
  void handle_request(WaitRequest request);
  void handle_request(MisuseReport report);
  void handle_request(FinishRequest request);
  void wake_ranks(std::vector<int> ranks);
  void schedule_next_rank();
  void handle_quiescence();
  void fail_run(RunResult failure);
  RunResult make_timeout_failure() const;

  RunOptions options_;
  SchedulingMode mode_;
  ResumeCallback resume_;
  MatchingEngine engine_;
  std::vector<RankState> ranks_;
  std::deque<int> runnable_ranks_;
  std::minstd_rand random_engine_;
  int current_rank_ = 0;
  int idle_poll_count_ = 0;
  Clock::time_point last_progress_ = Clock::now();
  bool is_finished_ = false;
  RunResult result_;
};

}  // namespace shardcheck::comm
