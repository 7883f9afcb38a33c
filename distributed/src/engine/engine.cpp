#include "engine/engine.h"

#include "engine/diagnosis.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>

namespace shardcheck::comm {
namespace {

constexpr std::string_view tag_order_warning =
    "Tags match messages out of their posting order. NCCL ignores tags, and would match them "
    "differently.";

constexpr std::string_view mixed_batching_warning =
    "A batched send or receive is matched with an unbatched one. NCCL hangs on this unless the "
    "group is initialized eagerly, with a device_id.";

/// Returns the reasons why Gloo or NCCL would reject `op`, which the simulator accepts.
std::vector<std::string_view> list_compatibility_warnings(const Op& op, const WorkItem& item) {
  std::vector<std::string_view> warnings;
  if (op.kind == OpKind::all_gather &&
      std::ranges::adjacent_find(op.recv_counts, std::not_equal_to()) != op.recv_counts.end()) {
    warnings.emplace_back("Gloo would reject an all_gather of unequal sizes.");
  }
  if (op.kind == OpKind::send && op.peer == item.member) {
    warnings.emplace_back(item.batched
                              ? "Gloo would reject a send to self."
                              : "Gloo and NCCL would reject a send to self outside a batch.");
  }
  if (op.kind == OpKind::recv && op.peer == any_source) {
    warnings.emplace_back("NCCL would reject a receive from any source.");
  }
  if (is_bitwise(op.reduction)) {
    warnings.emplace_back("NCCL would reject a bitwise reduction.");
  }
  if (op.dtype == c10::ScalarType::Short) {
    warnings.emplace_back("NCCL would reject 16-bit integers.");
  }
  return warnings;
}

TraceEvent make_trace_event(const Op& op, const WorkItem& item, int64_t logical_time) {
  const std::vector<int>& members = item.group->key.members;
  TraceEvent event = {.name = std::string(to_string(op.kind)),
                      .group = item.group->key.name,
                      .dtype = c10::toString(op.dtype),
                      .batch = item.batched ? item.id : -1,
                      .issue_time = logical_time};
  const bool is_p2p = is_point_to_point(op.kind);
  const int64_t element_size = c10::elementSize(op.dtype);
  for (size_t i = 0; i < op.send_counts.size(); ++i) {
    const int peer = is_p2p ? op.peer : static_cast<int>(i);
    if (peer != item.member) {
      event.bytes_sent += op.send_counts[i] * element_size;
      event.bytes_received += op.recv_counts[i] * element_size;
    }
    const bool exchanges_data = peer != item.member && op.send_counts[i] + op.recv_counts[i] > 0;
    if (is_p2p ? peer != any_source : exchanges_data) {
      event.peers.push_back(members[peer]);
    }
  }
  return event;
}

}  // namespace

MatchingEngine::MatchingEngine(int world_size, Ordering ordering, PayloadMode payload_mode)
    : ordering_(ordering), payload_mode_(payload_mode), work_items_(world_size) {
  trace_.ranks.resize(world_size);
}

int MatchingEngine::join_group(GroupKey key) {
  const auto [position, is_new] = group_ids_.try_emplace(std::move(key), groups_.size());
  if (is_new) {
    groups_.push_back(std::make_unique<GroupState>());
    groups_.back()->key = position->first;
    groups_.back()->members.resize(position->first.members.size());
  }
  return position->second;
}

int MatchingEngine::enqueue_work(int group_id, int member, std::vector<Op> ops, bool batched) {
  GroupState& group = *groups_.at(group_id);
  const int rank = group.key.members.at(member);
  const int id = work_items_[rank].size();
  WorkItem& item = *work_items_[rank].emplace_back(std::make_unique<WorkItem>());
  item = {.rank = rank, .id = id, .group = &group, .member = member, .batched = batched};
  item.pending_op_count = ops.size();
  item.ops.reserve(ops.size());
  std::vector<TraceEvent>& events = trace_.ranks[rank];
  for (Op& op : ops) {
    for (const std::string_view text : list_compatibility_warnings(op, item)) {
      add_warning(text);
    }
    events.push_back(make_trace_event(op, item, clock_++));
    item.ops.push_back({.op = std::move(op), .item = &item, .trace_index = events.size() - 1});
  }

  MemberState& queue = group.members[member];
  if (ordering_ == Ordering::loose) {
    ready_items_.push_back(&item);
  } else if (queue.head == nullptr) {
    queue.head = queue.tail = &item;
    ready_items_.push_back(&item);
  } else {
    queue.tail->next = &item;
    queue.tail = &item;
  }
  start_ready_items();
  return id;
}

void MatchingEngine::start_ready_items() {
  // Completing a work item can make another ready, so ready_items_ grows during the loop.
  for (size_t i = 0; i < ready_items_.size(); ++i) {
    WorkItem& item = *ready_items_[i];
    if (std::exchange(item.started, true)) {
      continue;
    }
    for (PostedOp& posted_op : item.ops) {
      if (misuse_) {
        break;
      }
      if (is_point_to_point(posted_op.op.kind)) {
        start_point_to_point(posted_op);
      } else {
        start_collective(posted_op);
      }
    }
  }
  ready_items_.clear();
}

void MatchingEngine::start_point_to_point(PostedOp& posted_op) {
  const bool is_send = posted_op.op.kind == OpKind::send;
  MemberState& receiver =
      posted_op.item->group->members[is_send ? posted_op.op.peer : posted_op.item->member];
  std::vector<PostedOp*>& candidates = is_send ? receiver.recvs : receiver.sends;
  for (auto candidate = candidates.begin(); candidate != candidates.end(); ++candidate) {
    PostedOp& send = is_send ? posted_op : **candidate;
    PostedOp& recv = is_send ? **candidate : posted_op;
    const bool is_any_source = recv.op.peer == any_source;
    if (!is_any_source && recv.op.peer != send.item->member) {
      continue;
    }
    if ((ordering_ == Ordering::loose || is_any_source) && send.op.tag != recv.op.tag) {
      add_warning(tag_order_warning);
      continue;
    }
    candidates.erase(candidate);
    transfer_message(send, recv);
    return;
  }
  (is_send ? receiver.sends : receiver.recvs).push_back(&posted_op);
}

void MatchingEngine::transfer_message(PostedOp& send, PostedOp& recv) {
  misuse_ = find_message_mismatch(send, recv);
  if (misuse_) {
    return;
  }
  if (send.item->batched != recv.item->batched) {
    add_warning(mixed_batching_warning);
  }
  if (recv.op.peer == any_source) {
    recv.op.peer = send.item->member;
    trace_.ranks[recv.item->rank][recv.trace_index].peers = {send.item->rank};
  }
  recv.output = send.op.input;
  complete_op(send);
  complete_op(recv);
}

void MatchingEngine::start_collective(PostedOp& posted_op) {
  GroupState& group = *posted_op.item->group;
  posted_op.sequence_number = group.members[posted_op.item->member].collective_count++;
  PendingCollective& collective = group.pending_collectives[posted_op.sequence_number];
  if (collective.first_op == nullptr) {
    collective.first_op = &posted_op;
    collective.ops.resize(group.members.size());
  }
  collective.ops[posted_op.item->member] = &posted_op;
  misuse_ = find_collective_mismatch(*collective.first_op, posted_op);
  if (misuse_ || ++collective.started_count < group.members.size()) {
    return;
  }
  misuse_ = find_size_mismatch(collective.ops);
  if (misuse_) {
    return;
  }
  if (payload_mode_ == PayloadMode::included) {
    exchange_chunks(collective.ops);
  }
  for (PostedOp* op : collective.ops) {
    complete_op(*op);
  }
  group.pending_collectives.erase(posted_op.sequence_number);
}

void MatchingEngine::exchange_chunks(std::span<PostedOp* const> ops) {
  const Op& first = ops[0]->op;
  std::vector<SharedBuffer> chunks(ops.size());
  if (sends_same_to_all(first.kind)) {
    std::ranges::transform(ops, chunks.begin(), [](PostedOp* sender) { return sender->op.input; });
    const SharedBuffer result = combine_chunks(first, chunks);
    for (PostedOp* receiver : ops) {
      const bool receives = std::ranges::max(receiver->op.recv_counts) > 0;
      receiver->output = receives ? result : SharedBuffer();
    }
    return;
  }
  std::vector<std::vector<SharedBuffer>> outgoing;
  outgoing.reserve(ops.size());
  for (const PostedOp* sender : ops) {
    outgoing.push_back(split_input(sender->op));
  }
  for (size_t receiver = 0; receiver < ops.size(); ++receiver) {
    std::ranges::transform(outgoing, chunks.begin(),
                           [&](auto& sender) { return sender[receiver]; });
    ops[receiver]->output = combine_chunks(first, chunks);
  }
}

void MatchingEngine::complete_op(PostedOp& posted_op) {
  WorkItem& item = *posted_op.item;
  posted_op.is_completed = true;
  posted_op.op.input = {};
  trace_.ranks[item.rank][posted_op.trace_index].completion_time = clock_++;
  if (--item.pending_op_count > 0) {
    return;
  }
  completed_items_.push_back(&item);
  if (ordering_ == Ordering::strict) {
    item.group->members[item.member].head = item.next;
    if (item.next != nullptr) {
      ready_items_.push_back(item.next);
    }
  }
}

std::string MatchingEngine::format_work_item(int rank, int work_id) const {
  std::string text;
  for (const PostedOp& posted_op : work_items_[rank].at(work_id)->ops) {
    text += (text.empty() ? "" : " with ") + format_op(posted_op);
  }
  return text;
}

WorkResult MatchingEngine::take_work_result(int rank, int work_id) {
  WorkResult result = {.work_id = work_id};
  for (PostedOp& posted_op : work_items_[rank][work_id]->ops) {
    result.outputs.push_back(std::exchange(posted_op.output, {}));
    if (posted_op.op.kind == OpKind::recv) {
      result.source = posted_op.op.peer;
    }
  }
  return result;
}

std::optional<RunResult> MatchingEngine::diagnose_quiescence(std::span<const int> awaited_ids) {
  if (std::ranges::max(awaited_ids) < 0) {
    return find_unmatched_ops(work_items_);
  }
  RunResult failure = diagnose_deadlock(work_items_, awaited_ids);
  const auto is_pending_receive_or_collective = [](const PostedOp& posted_op) {
    return !posted_op.is_completed && posted_op.op.kind != OpKind::send;
  };
  const int awaited_id = awaited_ids[failure.rank];
  const bool progresses_with_buffering =
      awaited_id >= 0 && std::ranges::none_of(work_items_[failure.rank][awaited_id]->ops,
                                              is_pending_receive_or_collective);
  if (ordering_ == Ordering::strict && progresses_with_loose_ordering(awaited_ids)) {
    failure.message +=
        "\nGloo and MPI would hide this: they let sends and receives progress independently, while "
        "NCCL starts a rank's operations on a group in order. Batch the operations, let alternate "
        "ranks receive first, or use the loose ordering if NCCL is not a target.";
  } else if (progresses_with_buffering) {
    failure.message +=
        "\nMPI would hide this while messages are small enough to buffer. Gloo and NCCL hang.";
  }
  return failure;
}

bool MatchingEngine::progresses_with_loose_ordering(std::span<const int> awaited_ids) {
  const Trace saved_trace = trace_;
  const std::vector<std::string> saved_warnings = warnings_;
  ordering_ = Ordering::loose;
  for (const auto& item : work_items_ | std::views::join) {
    ready_items_.push_back(item.get());
  }
  start_ready_items();
  trace_ = saved_trace;
  warnings_ = saved_warnings;
  return std::ranges::any_of(take_completed_items(), [&](const WorkItem* item) {
    return awaited_ids[item->rank] == item->id;
  });
}

void MatchingEngine::add_warning(std::string_view text) {
  if (!std::ranges::contains(warnings_, text)) {
    warnings_.emplace_back(text);
  }
}

}  // namespace shardcheck::comm
