#pragma once

#include "engine/shared_buffer.h"

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardcheck::comm {

enum class OpKind : uint8_t {
  send,
  recv,
  barrier,
  broadcast,
  all_reduce,
  reduce,
  all_gather,
  gather,
  scatter,
  reduce_scatter,
  all_to_all,
};

enum class Reduction : uint8_t { none, sum, avg, product, min, max, band, bor, bxor };

inline constexpr int any_source = -1;

/// One rank's arguments to one communication operation. All ranks are group ranks.
///
/// Every collective is modeled as an exchange: this rank sends `send_counts[r]` elements to rank r
/// and receives `recv_counts[r]` from it. The received chunks are reduced, or concatenated if
/// `reduction` is `none`. A send or a receive has one count, for its peer.
struct Op {
  OpKind kind = OpKind::barrier;
  c10::ScalarType dtype = c10::ScalarType::Byte;
  Reduction reduction = Reduction::none;
  /// The peer of a send or receive, or the root of a rooted collective.
  int peer = 0;
  int tag = 0;
  std::vector<int64_t> send_counts;
  std::vector<int64_t> recv_counts;
  /// The data to send: one chunk if `sends_same_to_all(kind)`, else one per rank, concatenated.
  SharedBuffer input;
};

inline bool is_point_to_point(OpKind kind) {
  return kind == OpKind::send || kind == OpKind::recv;
}
bool has_root(OpKind kind);
bool sends_same_to_all(OpKind kind);
bool is_bitwise(Reduction reduction);
bool can_reduce(Reduction reduction, c10::ScalarType dtype);
std::string_view to_string(OpKind kind);
std::string_view to_string(Reduction reduction);

/// Splits the input of the collective `op` into one chunk per destination rank.
std::vector<SharedBuffer> split_input(const Op& op);

/// Reduces equal-sized `chunks` in rank order. As in a ring all-reduce, each partial result is
/// rounded to `dtype`. As in NCCL, `avg` scales floats before the sum and divides integers after.
SharedBuffer reduce_chunks(Reduction reduction, c10::ScalarType dtype,
                           std::span<const SharedBuffer> chunks);

/// Computes the output of the collective `op` from `chunks`, one per source rank.
SharedBuffer combine_chunks(const Op& op, std::span<const SharedBuffer> chunks);

/// Formats `op`, such as "send(6 x Float to rank 3, tag 1)". `members` maps group ranks to mesh
/// ranks.
std::string format_op(const Op& op, std::span<const int> members);

/// Returns `category` followed by the attributes of `op` that are independent of ranks and sizes.
std::string make_failure_kind(std::string_view category, const Op& op);

/// Joins `numbers` with `separator`, replacing the middle of a list of more than 10 with "...".
std::string format_truncated_list(std::span<const int> numbers, std::string_view separator = ", ");

}  // namespace shardcheck::comm
