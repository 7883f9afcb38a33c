#include "sharding/dimension_split.h"

#include <algorithm>
#include <numeric>

namespace shardcheck::sharding {
namespace {

/// Partitions the shard `parent` over `axis_size` ranks by `spec`, and appends the results to
/// `children`.
void append_child_shards(const IndexMap& parent, const ShardSpec& spec, int axis_size,
                         std::vector<IndexMap>& children) {
  if (spec.owners.empty()) {
    for (IndexMap& child : index_maps(spec.partition, std::ssize(parent), axis_size)) {
      for (int64_t& index : child) {
        index = index == padding_index ? padding_index : parent[index];
      }
      children.push_back(std::move(child));
    }
    return;
  }
  const size_t first_child = children.size();
  children.resize(first_child + axis_size);
  for (const int64_t index : parent) {
    if (index != padding_index) {
      children[first_child + spec.owners[index]].push_back(index);
    }
  }
}

}  // namespace

std::vector<DimensionSplit> list_dimension_splits(std::span<const int64_t> shape,
                                                  std::span<const AxisPlacement> axes) {
  std::vector<DimensionSplit> splits;
  for (const AxisPlacement& axis : axes) {
    if (axis.kind != AxisPlacement::shard) {
      continue;
    }
    const ShardSpec& spec = axis.spec;
    const auto existing = std::ranges::find_if(splits, [&](const DimensionSplit& split) {
      return split.dim == axis.dim && split.outer == spec.outer && split.inner == spec.inner;
    });
    if (existing == splits.end()) {
      const int64_t n = shape[axis.dim] / spec.outer / spec.inner;
      splits.push_back({axis.dim, spec.outer, n, spec.inner, {&axis}});
    } else {
      existing->axes.push_back(&axis);
    }
  }
  return splits;
}

std::vector<IndexMap> partition_dimension(const DimensionSplit& split, const Mesh& mesh) {
  std::vector<IndexMap> shards(1);
  shards[0].resize(split.n);
  std::ranges::iota(shards[0], 0);
  for (const AxisPlacement* axis : split.axes) {
    const int axis_size = get_axis_size(mesh, axis->axis);
    std::vector<IndexMap> children;
    children.reserve(shards.size() * axis_size);
    for (const IndexMap& parent : shards) {
      append_child_shards(parent, axis->spec, axis_size, children);
    }
    shards = std::move(children);
  }
  return shards;
}

IndexMap get_local_indices(const DimensionSplit& split, const Mesh& mesh, int rank) {
  size_t shard_index = 0;
  for (const AxisPlacement* axis : split.axes) {
    shard_index =
        shard_index * get_axis_size(mesh, axis->axis) + get_mesh_coordinate(mesh, axis->axis, rank);
  }
  return std::move(partition_dimension(split, mesh)[shard_index]);
}

bool has_padding(const std::vector<IndexMap>& shards) {
  return std::ranges::any_of(
      shards, [](const IndexMap& shard) { return std::ranges::contains(shard, padding_index); });
}

IndexMap expand_index_map(const IndexMap& map, int64_t outer, int64_t n, int64_t inner) {
  IndexMap indices;
  indices.reserve(outer * map.size() * inner);
  for (int64_t outer_index = 0; outer_index < outer; ++outer_index) {
    for (const int64_t block : map) {
      for (int64_t inner_index = 0; inner_index < inner; ++inner_index) {
        indices.push_back(block == padding_index ? padding_index
                                                 : (outer_index * n + block) * inner + inner_index);
      }
    }
  }
  return indices;
}

}  // namespace shardcheck::sharding
