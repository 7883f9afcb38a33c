#include <shardcheck/distributed/partition.h>

#include "sharding/to_host.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstring>
#include <format>
#include <stdexcept>

namespace shardcheck {
namespace {

int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

/// Appends the indices [begin, end) to `map`, with `padding_index` for those >= `length`.
void append_index_range(IndexMap& map, int64_t begin, int64_t end, int64_t length) {
  for (int64_t index = begin; index < end; ++index) {
    map.push_back(index < length ? index : padding_index);
  }
}

IndexMap make_index_map(Partition partition, int64_t length, int64_t world_size, int64_t rank) {
  IndexMap map;
  const int64_t chunk_size = ceil_div(length, world_size);
  switch (partition) {
    case Partition::balanced: {
      const auto get_shard_start = [&](int64_t owner) {
        return owner * (length / world_size) + std::min(owner, length % world_size);
      };
      append_index_range(map, get_shard_start(rank), get_shard_start(rank + 1), length);
      break;
    }
    case Partition::chunk:
      append_index_range(map, rank * chunk_size, std::min((rank + 1) * chunk_size, length), length);
      break;
    case Partition::padded:
      append_index_range(map, rank * chunk_size, (rank + 1) * chunk_size, length);
      break;
    case Partition::zigzag: {
      const int64_t zigzag_chunk_size = ceil_div(length, 2 * world_size);
      for (const int64_t chunk : {rank, 2 * world_size - 1 - rank}) {
        append_index_range(map, chunk * zigzag_chunk_size, (chunk + 1) * zigzag_chunk_size, length);
      }
      break;
    }
    case Partition::striped:
      for (int64_t index = rank; index < length; index += world_size) {
        map.push_back(index);
      }
      break;
  }
  return map;
}

/// Allocates an uninitialized CPU tensor like `x`, with size `row_count` along `axis`.
at::Tensor allocate_with_row_count(const at::Tensor& x, int64_t axis, int64_t row_count) {
  at::DimVector sizes(x.sizes());
  sizes[axis] = row_count;
  return at::detail::empty_cpu(sizes, x.scalar_type());
}

/// A contiguous CPU tensor viewed as [outer, row_count, row_bytes]. Every run shards each tensor
/// for each rank, and memcpy costs a fraction of `index_select`.
struct RowView {
  RowView(const at::Tensor& x, int64_t axis)
      : data(static_cast<std::byte*>(x.data_ptr())),
        outer(c10::multiply_integers(x.sizes().slice(0, axis))),
        row_count(x.size(axis)),
        row_bytes(c10::multiply_integers(x.sizes().slice(axis + 1)) * x.element_size()) {}

  void copy_row(int64_t row, const RowView& source, int64_t source_row) const {
    for (int64_t i = 0; i < outer && row_bytes > 0; ++i) {
      std::memcpy(data + (i * row_count + row) * row_bytes,
                  source.data + (i * source.row_count + source_row) * row_bytes, row_bytes);
    }
  }

  std::byte* data;
  int64_t outer;
  int64_t row_count;
  int64_t row_bytes;
};

void check_index_range(const IndexMap& map, int64_t length) {
  for (const int64_t index : map) {
    if (index < padding_index || index >= length) {
      throw std::invalid_argument(
          std::format("index map entries must be in [-1, {}), got {}", length, index));
    }
  }
}

}  // namespace

std::vector<IndexMap> index_maps(Partition partition, int64_t length, int world_size) {
  if (length < 0 || world_size < 1) {
    throw std::invalid_argument(
        std::format("length must be >= 0 and world_size >= 1, got {} and {}", length, world_size));
  }
  std::vector<IndexMap> maps;
  maps.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    maps.push_back(make_index_map(partition, length, world_size, rank));
  }
  return maps;
}

std::vector<IndexMap> index_maps(std::span<const int64_t> owners, int world_size) {
  std::vector<IndexMap> maps(world_size);
  for (int64_t token = 0; token < std::ssize(owners); ++token) {
    if (owners[token] < 0 || owners[token] >= world_size) {
      throw std::invalid_argument(std::format("owners[{}] must be in [0, {}], got {}", token,
                                              world_size - 1, owners[token]));
    }
    maps[owners[token]].push_back(token);
  }
  return maps;
}

at::Tensor take_rows(const at::Tensor& global_tensor, int64_t axis, const IndexMap& map,
                     double fill) {
  axis = c10::maybe_wrap_dim(axis, global_tensor.dim());
  check_index_range(map, global_tensor.size(axis));
  const at::Tensor source = sharding::to_host(global_tensor);
  const at::Tensor shard = allocate_with_row_count(global_tensor, axis, std::ssize(map));
  if (std::ranges::contains(map, padding_index)) {
    shard.fill_(fill);
  }
  const RowView source_rows(source, axis);
  const RowView target_rows(shard, axis);
  for (int64_t row = 0; row < target_rows.row_count; ++row) {
    if (map[row] != padding_index) {
      target_rows.copy_row(row, source_rows, map[row]);
    }
  }
  return global_tensor.is_cpu() ? shard : shard.to(global_tensor.device());
}

at::Tensor gather_rows(std::span<const at::Tensor> shards, int64_t axis,
                       std::span<const IndexMap> maps, int64_t length) {
  if (shards.empty() || shards.size() != maps.size()) {
    throw std::invalid_argument(
        std::format("gather_rows: shards must be non-empty with one shard per index map, got {} "
                    "shards for {} maps",
                    shards.size(), maps.size()));
  }
  axis = c10::maybe_wrap_dim(axis, shards[0].dim());
  const at::Tensor global_tensor = allocate_with_row_count(shards[0], axis, length).zero_();
  const RowView target_rows(global_tensor, axis);
  for (int64_t rank = std::ssize(shards) - 1; rank >= 0; --rank) {
    const IndexMap& map = maps[rank];
    check_index_range(map, length);
    at::DimVector sizes(global_tensor.sizes());
    sizes[axis] = std::ssize(map);
    if (!shards[rank].sizes().equals(sizes) || shards[rank].dtype() != global_tensor.dtype()) {
      throw std::invalid_argument(
          std::format("gather_rows: shards[{}] must be {} {}, got {} {}", rank,
                      c10::toString(global_tensor.scalar_type()), at::IntArrayRef(sizes).vec(),
                      c10::toString(shards[rank].scalar_type()), shards[rank].sizes().vec()));
    }
    const at::Tensor shard = sharding::to_host(shards[rank]);
    const RowView source_rows(shard, axis);
    for (int64_t row = 0; row < source_rows.row_count; ++row) {
      if (map[row] != padding_index) {
        target_rows.copy_row(map[row], source_rows, row);
      }
    }
  }
  return global_tensor;
}

at::Tensor to_index_tensor(const IndexMap& map) {
  at::Tensor index = at::detail::empty_cpu({std::ssize(map)}, at::kLong);
  std::ranges::copy(map, index.data_ptr<int64_t>());
  return index;
}

}  // namespace shardcheck
