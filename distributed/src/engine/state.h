#pragma once

#include "engine/op.h"

#include <shardcheck/distributed/run.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

// The engine's state for one run, which failure diagnosis also reads.
namespace shardcheck::comm {

/// Identifies a group: ranks that use equal keys join the same group.
struct GroupKey {
  std::string name;
  /// The mesh rank of each group rank.
  std::vector<int> members;

  auto operator<=>(const GroupKey&) const = default;
};

struct WorkItem;
struct GroupState;

struct PostedOp {
  Op op;
  WorkItem* item = nullptr;
  /// The index of this operation in its rank's trace.
  size_t trace_index = 0;
  /// The index of this collective within its group, or -1 until it starts.
  int64_t sequence_number = -1;
  bool is_completed = false;
  SharedBuffer output;
};

/// The unit that a rank enqueues on a group and waits for: one operation, or a batch.
struct WorkItem {
  int rank = 0;
  /// The index among the rank's work items.
  int id = 0;
  GroupState* group = nullptr;
  /// The group rank of `rank`.
  int member = 0;
  bool batched = false;
  bool started = false;
  std::vector<PostedOp> ops;
  size_t pending_op_count = 0;
  /// The work item that starts when this one completes.
  WorkItem* next = nullptr;
};

struct MemberState {
  /// The oldest and newest pending work items, under Ordering::strict.
  WorkItem* head = nullptr;
  WorkItem* tail = nullptr;
  int64_t collective_count = 0;
  /// Started but unmatched operations, oldest first: sends to this member, and its receives.
  std::vector<PostedOp*> sends;
  std::vector<PostedOp*> recvs;
};

/// A collective that some members have started.
struct PendingCollective {
  /// Indexed by group rank; null for members that have not started it.
  std::vector<PostedOp*> ops;
  const PostedOp* first_op = nullptr;
  size_t started_count = 0;
};

struct GroupState {
  GroupKey key;
  std::vector<MemberState> members;
  std::map<int64_t, PendingCollective> pending_collectives;
};

/// A rank's work items, indexed by id.
using WorkItemList = std::vector<std::unique_ptr<WorkItem>>;

}  // namespace shardcheck::comm
