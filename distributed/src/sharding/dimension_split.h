#pragma once

#include <shardcheck/distributed/placement.h>

#include <cstdint>
#include <span>
#include <vector>

namespace shardcheck::sharding {

/// The maximum n of a DimensionSplit.
inline constexpr int64_t max_block_count = int64_t{1} << 26;

/// A tensor dimension viewed as [outer, n, inner]: n blocks of `inner` indices. `axes` lists the
/// mesh axes that partition the blocks, in order.
struct DimensionSplit {
  int64_t dim = 0;
  int64_t outer = 1;
  int64_t n = 1;
  int64_t inner = 1;
  std::vector<const AxisPlacement*> axes;
};

/// Returns the distinct splits of `shape` that the shard placements in `axes` use. The results
/// point into `axes`.
std::vector<DimensionSplit> list_dimension_splits(std::span<const int64_t> shape,
                                                  std::span<const AxisPlacement> axes);

/// Returns the block indices of each shard, in row-major order of the coordinates on `split.axes`.
std::vector<IndexMap> partition_dimension(const DimensionSplit& split, const Mesh& mesh);

/// Returns the block indices that `rank` owns.
IndexMap get_local_indices(const DimensionSplit& split, const Mesh& mesh, int rank);

/// Returns whether any map in `shards` contains `padding_index`.
bool has_padding(const std::vector<IndexMap>& shards);

/// Expands `map`, which indexes the n of [outer, n, inner], to indices of the flattened dimension.
IndexMap expand_index_map(const IndexMap& map, int64_t outer, int64_t n, int64_t inner);

}  // namespace shardcheck::sharding
