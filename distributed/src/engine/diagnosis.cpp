#include "engine/diagnosis.h"

#include <shardcheck/internal/join.h>

#include <algorithm>
#include <format>
#include <ranges>
#include <utility>

namespace shardcheck::comm {
namespace {

constexpr size_t max_reported_ops = 3;

const PostedOp& find_first_pending_op(const WorkItem& item) {
  return *std::ranges::find(item.ops, false, &PostedOp::is_completed);
}

/// Returns the started operation that blocks `item`: its own, or one that it is queued behind.
const PostedOp& find_blocking_op(const WorkItem& item) {
  return find_first_pending_op(item.started ? item : *item.group->members[item.member].head);
}

/// Returns the mesh ranks that must issue a matching operation for `posted_op` to complete.
std::vector<int> list_required_ranks(const PostedOp& posted_op) {
  const GroupState& group = *posted_op.item->group;
  const bool is_p2p = is_point_to_point(posted_op.op.kind);
  if (is_p2p && posted_op.op.peer != any_source) {
    return {group.key.members[posted_op.op.peer]};
  }
  std::vector<int> required_ranks;
  for (size_t member = 0; member < group.members.size(); ++member) {
    if (is_p2p ? member != posted_op.item->member || group.members.size() == 1
               : group.pending_collectives.at(posted_op.sequence_number).ops[member] == nullptr) {
      required_ranks.push_back(group.key.members[member]);
    }
  }
  return required_ranks;
}

std::string format_rank_list(std::span<const int> ranks) {
  return std::format("rank{} {}", ranks.size() == 1 ? "" : "s", format_truncated_list(ranks));
}

std::string format_last_ops(const WorkItemList& items) {
  std::vector<std::string> ops;
  for (const auto& item : items | std::views::reverse | std::views::take(max_reported_ops)) {
    for (const PostedOp& posted_op : item->ops | std::views::reverse) {
      if (ops.size() < max_reported_ops) {
        ops.insert(ops.begin(), format_op(posted_op));
      }
    }
  }
  return ops.empty() ? "none" : join(ops, "; ");
}

std::string format_rank_state(int rank, const WorkItemList& items, int awaited_id) {
  std::string state = "has returned";
  if (awaited_id >= 0) {
    const WorkItem& item = *items[awaited_id];
    state = "waits for " + format_op(find_first_pending_op(item));
    if (!item.started) {
      state += ", queued behind " + format_op(find_blocking_op(item));
    }
    state += ", which needs " + format_rank_list(list_required_ranks(find_blocking_op(item)));
  }
  return std::format("\nrank {} {}\n  last operations: {}", rank, state, format_last_ops(items));
}

/// Follows the wait-for graph until it reaches a rank that has returned or is already on the path.
std::vector<int> find_wait_chain(std::span<const WorkItemList> rank_items,
                                 std::span<const int> awaited_ids) {
  int rank = std::ranges::find_if(awaited_ids, [](int work_id) { return work_id >= 0; }) -
             awaited_ids.begin();
  std::vector<int> chain = {rank};
  std::vector<bool> visited(rank_items.size());
  while (awaited_ids[rank] >= 0 && !visited[rank]) {
    visited[rank] = true;
    // Prefer a rank that has returned, which is the more likely root cause.
    rank = std::ranges::min(
        list_required_ranks(find_blocking_op(*rank_items[rank][awaited_ids[rank]])), {},
        [&](int other) { return awaited_ids[other] >= 0; });
    chain.push_back(rank);
  }
  return chain;
}

/// Formats the state of up to `max_reported_ranks` ranks, preferring those in `chain`.
std::string format_rank_states(std::span<const WorkItemList> rank_items,
                               std::span<const int> awaited_ids, std::span<const int> chain) {
  auto reported_ranks =
      std::views::iota(0, static_cast<int>(rank_items.size())) | std::ranges::to<std::vector>();
  std::ranges::stable_partition(reported_ranks,
                                [&](int rank) { return std::ranges::contains(chain, rank); });
  reported_ranks.resize(std::min(reported_ranks.size(), max_reported_ranks));
  std::ranges::sort(reported_ranks);
  std::string text;
  for (const int rank : reported_ranks) {
    text += format_rank_state(rank, rank_items[rank], awaited_ids[rank]);
  }
  if (reported_ranks.size() < rank_items.size()) {
    text += std::format("\nand {} more ranks", rank_items.size() - reported_ranks.size());
  }
  return text;
}

std::vector<BlockedOperation> list_blocked_operations(std::span<const WorkItemList> rank_items,
                                                      std::span<const int> awaited_ids) {
  std::vector<BlockedOperation> blocked_ops(rank_items.size());
  for (size_t rank = 0; rank < rank_items.size(); ++rank) {
    if (awaited_ids[rank] >= 0) {
      const PostedOp& posted_op = find_blocking_op(*rank_items[rank][awaited_ids[rank]]);
      blocked_ops[rank] = {format_op(posted_op), list_required_ranks(posted_op)};
    }
  }
  return blocked_ops;
}

RunResult make_unmatched_op_failure(const PostedOp& posted_op,
                                    std::span<const WorkItemList> rank_items) {
  const int rank = posted_op.item->rank;
  const std::vector<int> required_ranks = list_required_ranks(posted_op);
  const char* const summary = posted_op.op.kind == OpKind::send ? "A message is never received"
                              : posted_op.op.kind == OpKind::recv
                                  ? "A message is never sent"
                                  : "A collective is never completed";
  // The failure kind omits the N of "subgroup N", which can vary with the world size.
  const std::string& group_name = posted_op.item->group->key.name;
  return {.outcome = RunStatus::misuse,
          .rank = rank,
          .message =
              std::format("{}: rank {} calls {}, but {} returned without starting the "
                          "matching operation.{}{}",
                          summary, rank, format_op(posted_op), format_rank_list(required_ranks),
                          format_rank_state(rank, rank_items[rank], -1),
                          format_rank_state(required_ranks[0], rank_items[required_ranks[0]], -1)),
          .failure_kind = make_failure_kind(
              "unmatched:" + group_name.substr(0, group_name.find(' ')), posted_op.op)};
}

RunResult make_mismatch_failure(std::string kind, std::string_view description,
                                const PostedOp& other, const PostedOp& failing) {
  const auto get_rank = [](const PostedOp* posted_op) { return posted_op->item->rank; };
  const auto [low, high] = std::ranges::minmax({&other, &failing}, {}, get_rank);
  return {
      .outcome = RunStatus::misuse,
      .rank = failing.item->rank,
      .message = std::format("Ranks {0} and {1} {2}.\nrank {0}: {3}\nrank {1}: {4}", get_rank(low),
                             get_rank(high), description, format_op(*low), format_op(*high)),
      .failure_kind = std::move(kind)};
}

RunResult make_size_mismatch_failure(const PostedOp& sender, int64_t send_count,
                                     const PostedOp& receiver, int64_t recv_count) {
  const std::string description =
      std::format("disagree on a size: rank {} sends {} elements where rank {} expects {}",
                  sender.item->rank, send_count, receiver.item->rank, recv_count);
  return make_mismatch_failure("size-mismatch", description, sender, receiver);
}

}  // namespace

std::string format_op(const PostedOp& posted_op) {
  const GroupKey& key = posted_op.item->group->key;
  std::string text = format_op(posted_op.op, key.members);
  if (key.name != "world") {
    text += std::format(" on {} [{}]", key.name, format_truncated_list(key.members));
  }
  return text;
}

std::optional<RunResult> find_message_mismatch(const PostedOp& send, const PostedOp& recv) {
  if (send.op.tag != recv.op.tag) {
    return make_mismatch_failure("tag-mismatch",
                                 "use tags that match their messages differently from the posting "
                                 "order, by which NCCL matches them",
                                 send, recv);
  }
  if (send.op.dtype != recv.op.dtype) {
    return make_mismatch_failure("message-dtype-mismatch", "disagree on the dtype of a message",
                                 send, recv);
  }
  if (send.op.send_counts[0] != recv.op.recv_counts[0]) {
    return make_size_mismatch_failure(send, send.op.send_counts[0], recv, recv.op.recv_counts[0]);
  }
  return std::nullopt;
}

std::optional<RunResult> find_collective_mismatch(const PostedOp& first, const PostedOp& later) {
  if (first.op.kind != later.op.kind) {
    return make_mismatch_failure("collective-mismatch", "call different collectives", first, later);
  }
  if (first.op.dtype != later.op.dtype) {
    return make_mismatch_failure("collective-dtype-mismatch",
                                 "disagree on the dtype of a collective", first, later);
  }
  if (first.op.reduction != later.op.reduction) {
    return make_mismatch_failure("reduction-mismatch", "disagree on the reduction", first, later);
  }
  if (first.op.peer != later.op.peer) {
    return make_mismatch_failure("root-mismatch", "disagree on the root", first, later);
  }
  return std::nullopt;
}

std::optional<RunResult> find_size_mismatch(std::span<PostedOp* const> ops) {
  for (size_t receiver = 0; receiver < ops.size(); ++receiver) {
    for (size_t sender = 0; sender < ops.size(); ++sender) {
      const int64_t send_count = ops[sender]->op.send_counts[receiver];
      const int64_t recv_count = ops[receiver]->op.recv_counts[sender];
      if (send_count != recv_count) {
        return make_size_mismatch_failure(*ops[sender], send_count, *ops[receiver], recv_count);
      }
    }
  }
  return std::nullopt;
}

RunResult diagnose_deadlock(std::span<const WorkItemList> rank_items,
                            std::span<const int> awaited_ids) {
  const std::vector<int> full_chain = find_wait_chain(rank_items, awaited_ids);
  const int failing_rank = full_chain.back();
  std::span<const int> chain = full_chain;
  std::string summary;
  if (awaited_ids[failing_rank] < 0) {
    chain = chain.last(2);
    summary = std::format("rank {} waits for rank {}, which has returned", chain[0], failing_rank);
  } else {
    chain = {std::ranges::find(chain, failing_rank), chain.end()};
    summary = "circular wait among ranks " + format_truncated_list(chain, " -> ");
  }
  return {.outcome = RunStatus::deadlock,
          .rank = failing_rank,
          .message = std::format("Deadlock: {}.{}", summary,
                                 format_rank_states(rank_items, awaited_ids, chain)),
          .blocked_operations = list_blocked_operations(rank_items, awaited_ids)};
}

std::optional<RunResult> find_unmatched_ops(std::span<const WorkItemList> rank_items) {
  for (const auto& item : rank_items | std::views::join) {
    if (item->pending_op_count > 0) {
      return make_unmatched_op_failure(find_blocking_op(*item), rank_items);
    }
  }
  return std::nullopt;
}

}  // namespace shardcheck::comm
