#pragma once

#include "engine/op.h"
#include "engine/state.h"

#include <shardcheck/distributed/run.h>
#include <shardcheck/distributed/trace.h>

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardcheck::comm {

/// The results of a completed work item.
struct WorkResult {
  int work_id = 0;
  /// The output of each operation of the work item.
  std::vector<SharedBuffer> outputs;
  /// The group rank that its last receive was matched with.
  int source = any_source;
};

/// Whether operations include their input data. It is omitted if another transport carries it.
enum class PayloadMode { included, omitted };

/// Implements the semantics of every operation, its completion rule and the trace. A state machine:
/// it never blocks, and is independent of its callers and their scheduling.
class MatchingEngine {
 public:
  MatchingEngine(int world_size, Ordering ordering,
                 PayloadMode payload_mode = PayloadMode::included);

  /// Returns the id of the group with `key`, creating the group on first use.
  int join_group(GroupKey key);
  /// Enqueues `ops` as one work item of `member` in the group `group_id`, completes all operations
  /// that can now complete, and returns the id of the work item.
  int enqueue_work(int group_id, int member, std::vector<Op> ops, bool batched);

  bool is_completed(int rank, int work_id) const {
    return work_items_[rank].at(work_id)->pending_op_count == 0;
  }
  /// Formats the operations of a work item for a failure message.
  std::string format_work_item(int rank, int work_id) const;
  /// Returns the work items that have completed since the previous call.
  std::vector<const WorkItem*> take_completed_items() {
    return std::exchange(completed_items_, {});
  }
  WorkResult take_work_result(int rank, int work_id);

  /// Returns the first mismatch between ranks. No operation completes after it.
  const std::optional<RunResult>& get_misuse() const { return misuse_; }
  /// Returns the deadlock or unmatched operation, if any, once no rank can make progress.
  /// `awaited_ids[rank]` is the work item that the rank waits for, or -1 if it has returned. The
  /// engine must not process further operations afterward.
  std::optional<RunResult> diagnose_quiescence(std::span<const int> awaited_ids);

  void add_warning(std::string_view text);
  Trace& get_trace() { return trace_; }
  std::vector<std::string>& get_warnings() { return warnings_; }

 private:
  void start_ready_items();
  void start_point_to_point(PostedOp& posted_op);
  void transfer_message(PostedOp& send, PostedOp& recv);
  void start_collective(PostedOp& posted_op);
  void exchange_chunks(std::span<PostedOp* const> ops);
  void complete_op(PostedOp& posted_op);
  bool progresses_with_loose_ordering(std::span<const int> awaited_ids);

  Ordering ordering_;
  PayloadMode payload_mode_;
  std::vector<WorkItemList> work_items_;
  std::vector<std::unique_ptr<GroupState>> groups_;
  std::map<GroupKey, int> group_ids_;
  std::vector<WorkItem*> ready_items_;
  std::vector<const WorkItem*> completed_items_;
  std::optional<RunResult> misuse_;
  Trace trace_;
  int64_t clock_ = 0;
  std::vector<std::string> warnings_;
};

}  // namespace shardcheck::comm
