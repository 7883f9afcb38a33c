#pragma once

#include "clique.h"
#include "process_group/endpoint.h"
#include "process_group/op_builder.h"

#include <nccl.h>

#include <atomic>
#include <memory>

namespace shardcheck::nccl_sim {

/// One rank's handle to a group. A call in progress shares ownership, to survive ncclCommAbort.
struct Communicator {
  std::shared_ptr<comm::Endpoint> endpoint;
  comm::GroupHandle group;
  int device = 0;
  /// Null on a rank of a shardcheck mesh, whose run reports the failures.
  std::shared_ptr<CliqueMember> clique_member;
  std::atomic<bool> finalized = false;

  int get_rank() const { return group->member; }
  int size() const { return group->key.members.size(); }
  comm::OpBuilder make_op_builder() const { return {get_rank(), size()}; }
  /// Returns the deadlock or misuse message, if the clique has failed.
  std::optional<std::string> get_failure() const {
    return clique_member ? clique_member->get_clique().get_failure() : std::nullopt;
  }
  /// Throws Error with ncclInvalidUsage if the clique has failed.
  void throw_if_failed() const;
};

/// Returns the state of `comm`. Throws Error if `comm` is null, finalized or failed.
const std::shared_ptr<Communicator>& check_usable(ncclComm_t comm);

}  // namespace shardcheck::nccl_sim

struct ncclComm {
  std::shared_ptr<shardcheck::nccl_sim::Communicator> communicator;
  /// Whether a process group of the mesh owns it, in which case ncclCommDestroy is a no-op.
  bool is_borrowed = false;
};
