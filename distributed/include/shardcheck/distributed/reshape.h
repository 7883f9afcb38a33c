#pragma once

#include <shardcheck/distributed/placement.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardcheck {

struct ReshapeResult {
  /// std::nullopt if the reshape requires communication.
  std::optional<Placement> placement;
  /// Why the reshape requires communication, if `placement` is std::nullopt.
  std::string reason;
};

/// Propagates `from` through a reshape to `shape`: returns the placement under which each rank only
/// reshapes its local tensor. One size in `shape` may be -1. Throws std::invalid_argument if the
/// element counts differ.
///
///     reshaped({{6, 4}, sharded(0), 2}, {2, 3, 4}).placement  // sharded(0)
///     reshaped({{6, 4}, sharded(1), 2}, {24}).placement       // sharded(0, {.outer = 6})
///     reshaped({{6}, sharded(0), 2}, {3, 2}).reason           // a shard boundary splits a row
ReshapeResult reshaped(const Sharding& from, std::vector<int64_t> shape);

/// Returns `shape` with a size of -1 inferred from the element count of `from`. Throws
/// std::invalid_argument if the element counts cannot match.
std::vector<int64_t> resolve_shape(const std::vector<int64_t>& from, std::vector<int64_t> shape);

}  // namespace shardcheck
