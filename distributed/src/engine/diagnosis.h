#pragma once

#include "engine/state.h"

#include <optional>
#include <span>
#include <string>

// Detects and describes mismatched arguments, deadlocks and unmatched operations.
namespace shardcheck::comm {

/// The maximum number of ranks that a failure message describes.
inline constexpr size_t max_reported_ranks = 8;

/// Formats the operation, followed by its group unless that is the world group.
std::string format_op(const PostedOp& posted_op);

/// Compares the tag, dtype and element count of `send` and `recv`.
std::optional<RunResult> find_message_mismatch(const PostedOp& send, const PostedOp& recv);

/// Compares the kind, dtype, reduction and root. A failure is attributed to the rank of `later`.
std::optional<RunResult> find_collective_mismatch(const PostedOp& first, const PostedOp& later);

/// Compares the send and receive counts of one collective. `ops` is indexed by group rank.
std::optional<RunResult> find_size_mismatch(std::span<PostedOp* const> ops);

/// Returns the deadlock failure. `rank_items[rank]` contains the rank's work items, and
/// `awaited_ids[rank]` is the id of the one it waits for, or -1 if it has returned. At least one
/// rank must be waiting.
RunResult diagnose_deadlock(std::span<const WorkItemList> rank_items,
                            std::span<const int> awaited_ids);

/// Returns a failure for the first incomplete operation, if any. All ranks must have returned.
std::optional<RunResult> find_unmatched_ops(std::span<const WorkItemList> rank_items);

}  // namespace shardcheck::comm
