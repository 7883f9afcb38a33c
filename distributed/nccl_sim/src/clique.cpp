#include "clique.h"

#include <shardcheck/distributed/run_ranks.h>

#include <chrono>
#include <filesystem>
#include <format>
#include <mutex>
#include <utility>

namespace shardcheck::nccl_sim {
namespace {

/// Shared by all cliques, because threads can wait for each other across cliques.
std::mutex clique_mutex;
size_t waiting_thread_count = 0;

/// How often a waiting thread checks whether any thread remains that could wake it.
constexpr auto poll_interval = std::chrono::milliseconds(50);

bool are_all_threads_waiting() {
  // The directory has one link per thread, plus "." and "..".
  std::error_code ignored;
  return std::filesystem::hard_link_count("/proc/self/task", ignored) == waiting_thread_count + 2;
}

}  // namespace

Clique::Clique(int world_size)
    : ranks_(world_size),
      scheduler_(world_size, {}, comm::SchedulingMode::unordered, comm::PayloadMode::included,
                 [this](int rank, comm::EngineReply reply) {
                   if (ranks_[rank].waiting) {
                     set_waiting(ranks_[rank], false);
                     ranks_[rank].reply = std::move(reply);
                   }
                 }) {
  scheduler_.start_run();
}

void Clique::set_waiting(RankState& state, bool waiting) {
  waiting_thread_count += static_cast<int>(waiting) - static_cast<int>(state.waiting);
  state.waiting = waiting;
}

void Clique::submit_request(int rank, comm::RankRequest request) {
  const std::lock_guard lock(clique_mutex);
  submit_locked(rank, std::move(request));
}

void Clique::submit_locked(int rank, comm::RankRequest request) {
  if (scheduler_.is_finished()) {
    return;
  }
  if (std::holds_alternative<comm::WaitRequest>(request)) {
    set_waiting(ranks_[rank], true);
  }
  ranks_[rank].finished |= std::holds_alternative<comm::FinishRequest>(request);
  scheduler_.submit_request(rank, std::move(request));
  if (scheduler_.is_finished()) {
    const RunResult result = scheduler_.take_result();
    if (result.outcome != RunStatus::completed) {
      failure_ = std::format("{}: {}", to_string(result.outcome), result.message);
    }
    for (RankState& state : ranks_) {
      set_waiting(state, false);
    }
  }
  state_changed_.notify_all();
}

comm::EngineReply Clique::receive_reply(int rank) {
  std::unique_lock lock(clique_mutex);
  RankState& state = ranks_[rank];
  while (!state_changed_.wait_for(lock, poll_interval, [&] { return !state.waiting; })) {
    if (are_all_threads_waiting()) {
      finish_idle_ranks();
    }
  }
  return std::exchange(state.reply, std::nullopt).value_or(comm::EngineReply{.cancelled = true});
}

void Clique::finish_idle_ranks() {
  for (int rank = 0; rank < size(); ++rank) {
    if (!ranks_[rank].waiting && !ranks_[rank].finished) {
      submit_locked(rank, comm::FinishRequest());
    }
  }
  failure_->append(
      "\nEvery thread of the process is blocked in an NCCL call, so ranks without a pending call "
      "are treated as returned. A thread that drives several ranks must make their calls between "
      "ncclGroupStart and ncclGroupEnd.");
}

std::optional<std::string> Clique::get_failure() const {
  const std::lock_guard lock(clique_mutex);
  return failure_;
}

CliqueMember::CliqueMember(std::shared_ptr<Clique> clique, int rank)
    : clique_(std::move(clique)), rank_(rank) {
  endpoint_.begin_run({.mesh = clique_->size(), .rank = rank});
}

void CliqueMember::abort() {
  send(comm::MisuseReport{std::format("Rank {} aborted its communicator during a call.", rank_),
                          "communicator-aborted"});
}

}  // namespace shardcheck::nccl_sim
