#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardcheck {

/// One communication operation on one rank. All ranks are mesh ranks.
struct TraceEvent {
  /// "all_to_all", "all_gather", "all_reduce", "send", "recv" and so on.
  std::string name;
  /// Payload bytes sent to and received from other ranks. A collective counts as a direct exchange:
  /// an all-gather of 8 bytes on 4 ranks sends 24.
  int64_t bytes_sent = 0;
  int64_t bytes_received = 0;
  /// The peer of a send or receive, or the ranks that a collective exchanges data with.
  std::vector<int> peers;
  /// "world", the name of a mesh axis, or "subgroup N".
  std::string group;
  /// LibTorch's name for the element type, such as "Float" or "Long".
  std::string dtype;
  /// An id shared by the coalesced operations of one rank, or -1 if not coalesced.
  int batch = -1;
  /// Logical times of issue and of completion (-1 if never completed), counted in run events.
  int64_t issue_time = 0;
  int64_t completion_time = -1;

  bool operator==(const TraceEvent&) const = default;
};

/// The operations of each rank in one run, in issue order.
///
///     EXPECT_EQ(result.trace.count(0, "all_gather"), 1);  // sizes were exchanged once
///     EXPECT_LE(result.trace.max_bytes_sent(), 4096);
struct Trace {
  std::vector<std::vector<TraceEvent>> ranks;

  /// Returns the number of operations named `name` that `rank` issued.
  int64_t count(int rank, std::string_view name) const;
  /// Returns the total payload bytes that `rank` sent to other ranks.
  int64_t bytes_sent(int rank) const;
  /// Returns the total payload bytes that `rank` received from other ranks.
  int64_t bytes_received(int rank) const;
  /// Returns the maximum of `bytes_sent(rank)` over all ranks.
  int64_t max_bytes_sent() const;

  bool operator==(const Trace&) const = default;
};

/// Serializes `trace` as Chrome trace JSON for Perfetto, with 1 us per logical time step.
std::string chrome_trace(const Trace& trace);

}  // namespace shardcheck
