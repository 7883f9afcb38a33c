#pragma once

#include "engine/protocol.h"
#include "engine/scheduler.h"
#include "process_group/endpoint.h"

#include <condition_variable>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace shardcheck::nccl_sim {

/// A simulated mesh whose ranks run on the application's threads, with no timeout.
class Clique {
 public:
  explicit Clique(int world_size);

  int size() const { return ranks_.size(); }
  void submit_request(int rank, comm::RankRequest request);
  comm::EngineReply receive_reply(int rank);
  /// Returns the deadlock or misuse message, if the clique has failed.
  std::optional<std::string> get_failure() const;

 private:
  struct RankState {
    bool waiting = false;
    bool finished = false;
    std::optional<comm::EngineReply> reply;
  };

  void submit_locked(int rank, comm::RankRequest request);
  void set_waiting(RankState& state, bool waiting);
  void finish_idle_ranks();

  std::vector<RankState> ranks_;
  comm::Scheduler scheduler_;
  std::optional<std::string> failure_;
  std::condition_variable state_changed_;
};

/// One rank of a clique, shared by its communicators. The rank returns when all are destroyed.
class CliqueMember final : private comm::RankConnection {
 public:
  CliqueMember(std::shared_ptr<Clique> clique, int rank);
  ~CliqueMember() override { endpoint_.end_run({}); }

  comm::Endpoint& get_endpoint() { return endpoint_; }
  const Clique& get_clique() const { return *clique_; }
  /// Fails the clique. Thread-safe.
  void abort();

 private:
  void send(comm::RankRequest request) override {
    clique_->submit_request(rank_, std::move(request));
  }
  comm::EngineReply receive() override { return clique_->receive_reply(rank_); }
  void abandon() override { std::terminate(); }  // Unreachable: a failed clique rejects all calls.

  std::shared_ptr<Clique> clique_;
  int rank_;
  comm::Endpoint endpoint_{*this};
};

}  // namespace shardcheck::nccl_sim
