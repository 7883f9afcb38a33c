// The index arithmetic of placements. shard_tensor.cpp copies the tensor data.

#include <shardcheck/distributed/placement.h>

#include "sharding/dimension_split.h"

#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <format>
#include <map>
#include <numeric>
#include <stdexcept>

namespace shardcheck {
namespace {

using sharding::DimensionSplit;

template <class... Args>
void check_placement(bool condition, std::format_string<Args...> message, Args&&... args) {
  if (!condition) {
    throw std::invalid_argument("placement: " + std::format(message, std::forward<Args>(args)...));
  }
}

const MeshAxis& find_axis(const Mesh& mesh, const std::string& name) {
  const auto match = std::ranges::find(mesh.axes, name, &MeshAxis::name);
  check_placement(match != mesh.axes.end(),
                  "the mesh has no axis named '{0}'; add one with mesh.{0}=2", name);
  return *match;
}

void check_shape(const std::vector<int64_t>& shape) {
  uint64_t element_count = 1;
  for (const int64_t size : shape) {
    check_placement(size >= 0, "shape must have non-negative sizes, got {}", shape);
    check_placement(
        !c10::mul_overflows(element_count, std::max<uint64_t>(size, 1), &element_count) &&
            element_count < uint64_t{1} << 62,
        "shape must have fewer than 2^62 elements, got {}", shape);
  }
}

void check_shard_spec(const ShardSpec& spec, int64_t dim, int64_t size, int axis_size) {
  check_placement(spec.outer >= 1 && spec.inner >= 1 && size % spec.outer == 0 &&
                      size / spec.outer % spec.inner == 0,
                  "the size of dimension {} must factor as [{}, n, {}], got {}", dim, spec.outer,
                  spec.inner, size);
  const int64_t n = size / spec.outer / spec.inner;
  check_placement(spec.owners.empty() || std::ssize(spec.owners) == n,
                  "owners must have one entry for each of the {} blocks of dimension {}, got {}", n,
                  dim, spec.owners.size());
  for (const int64_t owner : spec.owners) {
    check_placement(0 <= owner && owner < axis_size, "each owner must be in [0, {}], got {}",
                    axis_size - 1, owner);
  }
}

/// Returns the coarsest split of `dim` that can represent each of `splits`.
DimensionSplit compute_common_split(const std::vector<DimensionSplit>& splits, int64_t dim,
                                    int64_t size) {
  if (splits.empty()) {
    return {.dim = dim, .inner = size};
  }
  DimensionSplit common_split = {.dim = dim, .outer = 0, .inner = 0};
  for (const DimensionSplit& split : splits) {
    common_split.outer = std::gcd(common_split.outer, split.outer);
    common_split.inner = std::gcd(common_split.inner, split.inner);
  }
  common_split.n = size / common_split.outer / common_split.inner;
  return common_split;
}

std::vector<DimensionSplit> list_splits_along(const Sharding& sharding, int64_t dim) {
  auto splits = sharding::list_dimension_splits(sharding.shape(), sharding.placement().axes);
  std::erase_if(splits, [&](const DimensionSplit& split) { return split.dim != dim; });
  return splits;
}

/// Returns the common split of `dim`, and the indices of its blocks that `rank` owns.
std::pair<DimensionSplit, IndexMap> get_local_blocks(const Sharding& sharding, int rank,
                                                     int64_t dim) {
  const Mesh& mesh = sharding.mesh();
  check_placement(0 <= rank && rank < mesh.size(), "rank must be in [0, {}], got {}",
                  mesh.size() - 1, rank);
  const std::vector<DimensionSplit> splits = list_splits_along(sharding, dim);
  const DimensionSplit common_split = compute_common_split(splits, dim, sharding.shape()[dim]);
  IndexMap local_blocks = {0};
  for (const DimensionSplit& split : splits) {
    IndexMap split_blocks = sharding::expand_index_map(
        sharding::get_local_indices(split, mesh, rank), split.outer / common_split.outer, split.n,
        split.inner / common_split.inner);
    if (&split != splits.data()) {
      std::erase_if(split_blocks, [&](int64_t block) {
        return !std::ranges::binary_search(local_blocks, block);
      });
    }
    local_blocks = std::move(split_blocks);
  }
  return {common_split, std::move(local_blocks)};
}

int64_t wrap_dim(int64_t dim, const std::vector<int64_t>& shape) {
  const int64_t dim_count = std::ssize(shape);
  check_placement(-dim_count <= dim && dim < dim_count,
                  "dim must be a dimension of shape {}, got {}", shape, dim);
  return dim < 0 ? dim + dim_count : dim;
}

}  // namespace

Placement replicated() {
  return {};
}

Placement sharded(int64_t dim, ShardSpec spec) {
  return sharded("", dim, std::move(spec));
}

Placement sharded(std::string axis, int64_t dim, ShardSpec spec) {
  return {{{std::move(axis), AxisPlacement::shard, dim, std::move(spec)}}};
}

Placement partial(std::string axis) {
  return {{{std::move(axis), AxisPlacement::partial_sum}}};
}

Placement operator+(Placement first, const Placement& second) {
  first.axes.append_range(second.axes);
  return first;
}

int get_axis_size(const Mesh& mesh, const std::string& axis) {
  return axis.empty() ? mesh.size() : find_axis(mesh, axis).size;
}

int get_mesh_coordinate(const Mesh& mesh, const std::string& axis, int rank) {
  if (axis.empty()) {
    return rank;
  }
  const MeshAxis& mesh_axis = find_axis(mesh, axis);
  for (const MeshAxis* inner_axis = &mesh.axes.back(); inner_axis != &mesh_axis; --inner_axis) {
    rank /= inner_axis->size;
  }
  return rank % mesh_axis.size;
}

Sharding::Sharding(std::vector<int64_t> shape, Placement placement, Mesh mesh)
    : shape_(std::move(shape)), placement_(std::move(placement)), mesh_(std::move(mesh)) {
  validate_mesh(mesh_);
  check_shape(shape_);
  for (AxisPlacement& axis : placement_.axes) {
    const int axis_size = get_axis_size(mesh_, axis.axis);
    check_placement(!axis.axis.empty() || placement_.axes.size() == 1,
                    "each term of a multi-axis placement must name its mesh axis");
    check_placement(std::ranges::count(placement_.axes, axis.axis, &AxisPlacement::axis) == 1,
                    "the mesh axis '{}' is used twice", axis.axis);
    if (axis.kind == AxisPlacement::shard) {
      axis.dim = wrap_dim(axis.dim, shape_);
      check_shard_spec(axis.spec, axis.dim, shape_[axis.dim], axis_size);
    }
  }
  for (const AxisPlacement& axis : placement_.axes) {
    if (axis.kind != AxisPlacement::shard) {
      continue;
    }
    const std::vector<DimensionSplit> splits = list_splits_along(*this, axis.dim);
    const int64_t block_count = compute_common_split(splits, axis.dim, shape_[axis.dim]).n;
    check_placement(block_count <= sharding::max_block_count,
                    "dimension {} must have at most {} blocks, got {}", axis.dim,
                    sharding::max_block_count, block_count);
    for (const DimensionSplit& split : splits) {
      check_placement(
          splits.size() == 1 || !sharding::has_padding(sharding::partition_dimension(split, mesh_)),
          "dimension {} is sharded with different outer or inner, so no axis may add shard padding",
          axis.dim);
    }
  }
}

IndexMap Sharding::index_map(int rank, int64_t dim) const {
  const auto [split, blocks] = get_local_blocks(*this, rank, wrap_dim(dim, shape_));
  return sharding::expand_index_map(blocks, split.outer, split.n, split.inner);
}

std::vector<int64_t> Sharding::local_shape(int rank) const {
  std::vector<int64_t> sizes = shape_;
  for (const AxisPlacement& axis : placement_.axes) {
    if (axis.kind == AxisPlacement::shard) {
      const auto [split, blocks] = get_local_blocks(*this, rank, axis.dim);
      sizes[axis.dim] = split.outer * std::ssize(blocks) * split.inner;
    }
  }
  return sizes;
}

IndexMap Sharding::elements(int rank) const {
  IndexMap flat_indices = {0};
  for (int64_t dim = 0; dim < std::ssize(shape_); ++dim) {
    const IndexMap dim_indices = index_map(rank, dim);
    IndexMap extended_indices;
    extended_indices.reserve(flat_indices.size() * dim_indices.size());
    for (const int64_t outer_index : flat_indices) {
      for (const int64_t index : dim_indices) {
        extended_indices.push_back(outer_index == padding_index || index == padding_index
                                       ? padding_index
                                       : outer_index * shape_[dim] + index);
      }
    }
    flat_indices = std::move(extended_indices);
  }
  return flat_indices;
}

std::vector<std::vector<int>> Sharding::replicas() const {
  // Ranks with equal coordinates on the placement's axes own the same elements, so each belongs to
  // a different replica.
  std::map<std::vector<int>, size_t> coordinate_counts;
  std::vector<std::vector<int>> replicas;
  for (int rank = 0; rank < mesh_.size(); ++rank) {
    std::vector<int> coordinates;
    coordinates.reserve(placement_.axes.size());
    for (const AxisPlacement& axis : placement_.axes) {
      coordinates.push_back(get_mesh_coordinate(mesh_, axis.axis, rank));
    }
    const size_t replica = coordinate_counts[coordinates]++;
    replicas.resize(std::max(replicas.size(), replica + 1));
    replicas[replica].push_back(rank);
  }
  return replicas;
}

}  // namespace shardcheck
