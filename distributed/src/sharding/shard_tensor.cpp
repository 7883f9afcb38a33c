// Shards and reassembles tensor data according to a placement.

#include <shardcheck/distributed/placement.h>

#include "sharding/to_host.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <cstring>
#include <format>
#include <set>
#include <stdexcept>

namespace shardcheck {
namespace {

std::byte* get_bytes(const at::Tensor& x) {
  return static_cast<std::byte*>(x.data_ptr());
}

void copy_elements(const at::Tensor& shard, const IndexMap& global_indices,
                   const at::Tensor& global_tensor) {
  const int64_t element_size = global_tensor.element_size();
  const std::byte* source = get_bytes(shard);
  std::byte* target = get_bytes(global_tensor);
  for (size_t first = 0, end = 1; first < global_indices.size(); first = end++) {
    if (global_indices[first] == padding_index) {
      continue;
    }
    while (end < global_indices.size() && global_indices[end] == global_indices[end - 1] + 1) {
      ++end;
    }
    std::memcpy(target + global_indices[first] * element_size, source + first * element_size,
                (end - first) * element_size);
  }
}

template <class T>
void add_elements(const at::Tensor& shard, const IndexMap& global_indices,
                  const at::Tensor& global_tensor) {
  const T* source = shard.const_data_ptr<T>();
  T* target = global_tensor.data_ptr<T>();
  for (size_t i = 0; i < global_indices.size(); ++i) {
    if (global_indices[i] != padding_index) {
      target[global_indices[i]] += source[i];
    }
  }
}

}  // namespace

at::Tensor Sharding::slice_local(const at::Tensor& global_tensor, int rank, double fill) const {
  if (!global_tensor.sizes().equals(shape_)) {
    throw std::invalid_argument(std::format("global_tensor must have shape {}, got {}", shape_,
                                            global_tensor.sizes().vec()));
  }
  std::set<int64_t> sharded_dims;
  for (const AxisPlacement& axis : placement_.axes) {
    if (axis.kind == AxisPlacement::shard) {
      sharded_dims.insert(axis.dim);
    }
  }
  at::Tensor local_tensor = global_tensor.detach();
  for (const int64_t dim : sharded_dims) {
    local_tensor = take_rows(local_tensor, dim, index_map(rank, dim), fill);
  }
  return sharded_dims.empty() ? local_tensor.clone(at::MemoryFormat::Contiguous) : local_tensor;
}

at::Tensor Sharding::shard(const at::Tensor& global_tensor, int rank, double fill) const {
  uint64_t term_count = 1;
  uint64_t term_index = 0;
  for (const AxisPlacement& axis : placement_.axes) {
    if (axis.kind == AxisPlacement::partial_sum) {
      const int axis_size = get_axis_size(mesh_, axis.axis);
      term_count *= axis_size;
      term_index = term_index * axis_size + get_mesh_coordinate(mesh_, axis.axis, rank);
    }
  }
  if (term_count == 1) {
    return slice_local(global_tensor, rank, fill);
  }
  const at::Tensor term = slice_local(global_tensor, rank, fill).cpu();
  const int64_t element_size = term.element_size();
  std::byte* data = get_bytes(term);
  for (uint64_t i = 0; i < static_cast<uint64_t>(term.numel()); ++i) {
    // Assign elements to terms by a hash, so that no term is aligned with a row or column.
    if (((i + 1) * 0x9e3779b97f4a7c15 >> 40) % term_count != term_index) {
      std::memset(data + i * element_size, 0, element_size);
    }
  }
  return term.to(global_tensor.device());
}

at::Tensor Sharding::reassemble(std::span<const at::Tensor> shards, size_t replica) const {
  const std::vector<std::vector<int>> replica_ranks = replicas();
  if (std::ssize(shards) != mesh_.size() || replica >= replica_ranks.size()) {
    throw std::invalid_argument(std::format(
        "shards must have {} tensors and replica must be < {}, got {} tensors and replica {}",
        mesh_.size(), replica_ranks.size(), shards.size(), replica));
  }
  for (const int rank : replica_ranks[replica]) {
    const at::Tensor& shard = shards[rank];
    if (!shard.defined() || !shard.sizes().equals(local_shape(rank))) {
      throw std::invalid_argument(std::format(
          "shards[{}] must have shape {}, got {}", rank, local_shape(rank),
          shard.defined() ? std::format("{}", shard.sizes().vec()) : "an undefined tensor"));
    }
  }
  const at::Tensor& first_shard = shards[replica_ranks[replica][0]];
  if (placement_.axes.empty()) {
    return first_shard.detach().cpu().clone(at::MemoryFormat::Contiguous);
  }
  const bool is_partial_sum =
      std::ranges::contains(placement_.axes, AxisPlacement::partial_sum, &AxisPlacement::kind);
  if (is_partial_sum && first_shard.is_complex()) {
    throw std::invalid_argument(
        std::format("the shards of a partial sum must have a real dtype, got {}",
                    c10::toString(first_shard.scalar_type())));
  }
  const at::ScalarType accumulation_dtype =
      first_shard.is_floating_point() ? at::kDouble : at::kLong;
  const at::Tensor global_tensor = at::detail::empty_cpu(
      shape_, is_partial_sum ? accumulation_dtype : first_shard.scalar_type());
  global_tensor.zero_();
  const auto write_shard = !is_partial_sum                     ? copy_elements
                           : accumulation_dtype == at::kDouble ? add_elements<double>
                                                               : add_elements<int64_t>;
  for (const int rank : replica_ranks[replica]) {
    write_shard(sharding::to_host(shards[rank].detach().to(at::kCPU, global_tensor.scalar_type())),
                elements(rank), global_tensor);
  }
  return global_tensor.to(first_shard.scalar_type());
}

}  // namespace shardcheck
