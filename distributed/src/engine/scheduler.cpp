#include "engine/scheduler.h"

#include "engine/diagnosis.h"

#include <algorithm>
#include <format>
#include <ranges>
#include <utility>

namespace shardcheck::comm {
namespace {

/// A rank may poll between other computations. After this many unsuccessful polls with no new
/// operation on any rank, it is treated as blocked.
constexpr int max_idle_polls = 10'000;

}  // namespace

Scheduler::Scheduler(int world_size, const RunOptions& options, SchedulingMode mode,
                     PayloadMode payload_mode, ResumeCallback resume)
    : options_(options),
      mode_(mode),
      resume_(std::move(resume)),
      engine_(world_size, options.ordering, payload_mode),
      ranks_(world_size),
      // Hash the seed: minstd_rand's first outputs are similar for adjacent seeds.
      random_engine_((options.seed * 0x9e3779b97f4a7c15) >> 33) {
  result_.results.resize(world_size);
}

void Scheduler::start_run() {
  wake_ranks(std::views::iota(0, static_cast<int>(ranks_.size())) | std::ranges::to<std::vector>());
  // Exclude the time to distribute large tasks from the first rank's timeout.
  last_progress_ = Clock::now();
  if (mode_ != SchedulingMode::unordered) {
    schedule_next_rank();
  }
}

void Scheduler::submit_request(int rank, RankRequest request) {
  if (is_finished_) {
    return;
  }
  if (mode_ == SchedulingMode::unordered) {
    current_rank_ = rank;
  }
  ranks_[rank].pending_requests.push_back(std::move(request));
  while (!is_finished_ && !ranks_[current_rank_].pending_requests.empty()) {
    RankRequest next_request = std::move(ranks_[current_rank_].pending_requests.front());
    ranks_[current_rank_].pending_requests.pop_front();
    last_progress_ = Clock::now();
    std::visit([this](auto& alternative) { handle_request(std::move(alternative)); }, next_request);
  }
}

void Scheduler::handle_request(JoinGroupRequest request) {
  ranks_[current_rank_].groups.emplace_back(engine_.join_group(std::move(request.key)),
                                            request.member);
}

void Scheduler::handle_request(EnqueueRequest request) {
  const auto [group, member] = ranks_[current_rank_].groups.at(request.group);
  ranks_[current_rank_].last_work_id =
      engine_.enqueue_work(group, member, std::move(request.ops), request.batched);
  if (engine_.get_misuse()) {
    fail_run(*engine_.get_misuse());
    return;
  }
  idle_poll_count_ = 0;
  std::vector<int> unblocked_ranks;
  for (const WorkItem* item : engine_.take_completed_items()) {
    RankState& state = ranks_[item->rank];
    state.completed_ids.push_back(item->id);
    if (state.wait && state.wait->work_id == item->id) {
      unblocked_ranks.push_back(item->rank);
    }
  }
  wake_ranks(std::move(unblocked_ranks));
}

void Scheduler::handle_request(WaitRequest request) {
  ranks_[current_rank_].last_work_id = request.work_id;
  const bool is_completed = engine_.is_completed(current_rank_, request.work_id);
  if (is_completed &&
      !std::ranges::contains(ranks_[current_rank_].completed_ids, request.work_id)) {
    // Only a rank with a separate data transport repeats a wait. It keeps its time slice.
    resume_(current_rank_, {});
    return;
  }
  if (is_completed || request.mode == WaitMode::validation) {
    wake_ranks({current_rank_});
    if (is_completed) {
      // The rank is not blocked, so it keeps its time slice.
      std::ranges::rotate(runnable_ranks_, runnable_ranks_.end() - 1);
    }
  } else {
    ranks_[current_rank_].wait = request;
  }
  schedule_next_rank();
}

void Scheduler::handle_request(MisuseReport report) {
  fail_run({.outcome = RunStatus::misuse,
            .rank = current_rank_,
            .message = std::move(report.message),
            .failure_kind = std::move(report.failure_kind)});
}

void Scheduler::handle_request(FinishRequest request) {
  if (request.status != RunStatus::completed) {
    fail_run({.outcome = request.status,
              .rank = current_rank_,
              .message = std::move(request.message),
              .failure_kind = std::move(request.failure_kind)});
    return;
  }
  for (const std::string& warning : request.warnings) {
    engine_.add_warning(warning);
  }
  result_.results[current_rank_] = std::move(request.result);
  schedule_next_rank();
}

void Scheduler::wake_ranks(std::vector<int> ranks) {
  // Avoid std::shuffle, whose result differs between standard libraries. Seed 0 keeps the order.
  for (size_t i = 1; i < ranks.size() && options_.seed != 0; ++i) {
    std::swap(ranks[i], ranks[random_engine_() % (i + 1)]);
  }
  for (const int rank : ranks) {
    RankState& state = ranks_[rank];
    EngineReply reply;
    for (const int work_id : state.completed_ids) {
      reply.results.push_back(engine_.take_work_result(rank, work_id));
    }
    state.completed_ids.clear();
    state.wait.reset();
    runnable_ranks_.push_back(rank);
    if (mode_ == SchedulingMode::serial) {
      state.deferred_reply = std::move(reply);
    } else {
      resume_(rank, std::move(reply));
    }
  }
}

void Scheduler::schedule_next_rank() {
  if (mode_ == SchedulingMode::unordered) {
    runnable_ranks_.erase(std::ranges::find(runnable_ranks_, current_rank_));
  }
  if (runnable_ranks_.empty()) {
    handle_quiescence();
  }
  if (is_finished_ || mode_ == SchedulingMode::unordered) {
    return;
  }
  current_rank_ = runnable_ranks_.front();
  runnable_ranks_.pop_front();
  if (mode_ == SchedulingMode::serial) {
    resume_(current_rank_, std::exchange(ranks_[current_rank_].deferred_reply, {}));
  }
}

void Scheduler::handle_quiescence() {
  std::vector<int> polling_ranks;
  std::vector<int> awaited_ids;
  for (const RankState& state : ranks_) {
    if (state.wait && state.wait->mode == WaitMode::quiescence) {
      polling_ranks.push_back(awaited_ids.size());
    }
    awaited_ids.push_back(state.wait ? state.wait->work_id : -1);
  }
  if (!polling_ranks.empty() && ++idle_poll_count_ <= max_idle_polls) {
    wake_ranks(std::move(polling_ranks));
  } else if (std::optional<RunResult> failure = engine_.diagnose_quiescence(awaited_ids)) {
    fail_run(std::move(*failure));
  } else {
    is_finished_ = true;
  }
}

std::chrono::milliseconds Scheduler::get_timeout() const {
  // The cap keeps milliseconds::max() from overflowing the clock.
  return std::min<std::chrono::milliseconds>(options_.timeout, std::chrono::years(1));
}

void Scheduler::check_deadline() {
  if (!is_finished_ && Clock::now() >= get_deadline()) {
    fail_run(make_timeout_failure());
  }
}

RunResult Scheduler::make_timeout_failure() const {
  const double seconds = options_.timeout.count() / 1e3;
  const auto format_last_op = [&](int rank) {
    const int work_id = ranks_[rank].last_work_id;
    return work_id < 0 ? "none" : engine_.format_work_item(rank, work_id);
  };
  if (mode_ != SchedulingMode::unordered) {
    return {RunStatus::timeout, current_rank_,
            std::format("Rank {} computed for more than {:g} s without communicating or returning."
                        "\nlast operation: {}",
                        current_rank_, seconds, format_last_op(current_rank_))};
  }
  std::vector<int> running_ranks(runnable_ranks_.begin(), runnable_ranks_.end());
  std::ranges::sort(running_ranks);
  std::string message = std::format(
      "No rank made progress for {:g} s: each rank below is blocked in its last operation, or "
      "computing after it.",
      seconds);
  for (const int rank : running_ranks | std::views::take(max_reported_ranks)) {
    message += std::format("\nrank {}, last operation: {}", rank, format_last_op(rank));
  }
  return {RunStatus::timeout, running_ranks[0], std::move(message)};
}

void Scheduler::fail_run(RunResult failure) {
  is_finished_ = true;
  result_ = std::move(failure);
}

RunResult Scheduler::take_result() {
  result_.trace = std::move(engine_.get_trace());
  result_.notes = std::move(engine_.get_warnings());
  return std::move(result_);
}

}  // namespace shardcheck::comm
