#pragma once

#include <shardcheck/distributed/mesh.h>
#include <shardcheck/distributed/partition.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace shardcheck {

/// Specifies how a dimension is sharded: it is viewed as [outer, n, inner], and n is partitioned.
///
///     {.outer = 3, .inner = head_dim}  // shards a fused QKV weight by heads
struct ShardSpec {
  Partition partition = Partition::balanced;
  /// A value above 1 gives DTensor's strided shard.
  int64_t outer = 1;
  int64_t inner = 1;
  /// If not empty, overrides `partition`: the owner's mesh coordinate for each of the n indices.
  std::vector<int64_t> owners;

  bool operator==(const ShardSpec&) const = default;
};

/// The placement of a tensor along one mesh axis.
struct AxisPlacement {
  enum Kind { shard, partial_sum };

  /// The name of the mesh axis. An empty name selects the flattened mesh.
  std::string axis;
  Kind kind = shard;
  /// The sharded tensor dimension, if `kind` is `shard`. A negative value counts from the end.
  int64_t dim = 0;
  ShardSpec spec;

  bool operator==(const AxisPlacement&) const = default;
};

/// The distribution of a tensor over a mesh. It is replicated along each mesh axis not in `axes`.
///
///     sharded(1)                                         // dimension 1, over all ranks
///     sharded("context", 0) + partial("tensor")
///     sharded("context", 0, {Partition::zigzag}) + sharded("tensor", 0)
///
/// If two mesh axes shard one dimension with the same `outer` and `inner`, the second shards each
/// local shard of the first. Otherwise a rank owns the intersection of its two shards, and neither
/// axis may add shard padding.
struct Placement {
  std::vector<AxisPlacement> axes;

  bool operator==(const Placement&) const = default;
};

/// Returns the placement in which every rank has the full tensor.
Placement replicated();
/// Returns the placement that shards `dim` over the flattened mesh.
Placement sharded(int64_t dim, ShardSpec spec = {});
/// Returns the placement that shards `dim` over the mesh axis `axis`.
Placement sharded(std::string axis, int64_t dim, ShardSpec spec = {});
/// Returns the placement in which the tensor is the sum of the local tensors along `axis`.
Placement partial(std::string axis = "");
/// Concatenates the axis placements of `first` and `second`.
Placement operator+(Placement first, const Placement& second);

/// Returns the size of the mesh axis `axis`, or the world size if `axis` is empty.
int get_axis_size(const Mesh& mesh, const std::string& axis);
/// Returns the coordinate of `rank` along the mesh axis `axis`, or `rank` if `axis` is empty.
int get_mesh_coordinate(const Mesh& mesh, const std::string& axis, int rank);

/// A placement resolved against a global shape and a mesh: maps each rank to its elements.
class Sharding {
 public:
  /// Throws std::invalid_argument if `placement` is not valid for `shape` and `mesh`.
  Sharding(std::vector<int64_t> shape, Placement placement, Mesh mesh);

  const std::vector<int64_t>& shape() const { return shape_; }
  /// Returns the placement, with each `dim` normalized to a non-negative value.
  const Placement& placement() const { return placement_; }
  const Mesh& mesh() const { return mesh_; }

  /// Returns the global index, or `padding_index`, of each local index of `rank` along `dim`.
  IndexMap index_map(int rank, int64_t dim) const;
  /// Returns the shape of the local tensor of `rank`, including shard padding.
  std::vector<int64_t> local_shape(int rank) const;
  /// Returns the flat global index, or `padding_index`, of each local element of `rank` in
  /// row-major order.
  IndexMap elements(int rank) const;

  /// Copies the elements of `global_tensor` that `rank` owns, with shard padding set to `fill`.
  /// Unlike `shard`, it does not split a partial sum into terms.
  at::Tensor slice_local(const at::Tensor& global_tensor, int rank, double fill = 0) const;
  /// Returns the local tensor of `rank` as a new tensor, with shard padding set to `fill`. The
  /// terms of a partial sum are exact: each element is on one rank and zero on the others.
  at::Tensor shard(const at::Tensor& global_tensor, int rank, double fill = 0) const;

  /// Returns the replicas: disjoint sets of ranks whose shards together form the global tensor.
  std::vector<std::vector<int>> replicas() const;
  /// Assembles the global tensor from the ranks of `replicas()[replica]`; `shards` is indexed by
  /// mesh rank. Partial sums are accumulated in fp64 and then rounded. Throws std::invalid_argument
  /// if a shard has the wrong shape.
  at::Tensor reassemble(std::span<const at::Tensor> shards, size_t replica = 0) const;

 private:
  std::vector<int64_t> shape_;
  Placement placement_;
  Mesh mesh_;
};

}  // namespace shardcheck
