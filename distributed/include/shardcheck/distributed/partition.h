#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

namespace shardcheck {

/// Schemes that shard one dimension over W ranks. The examples shard 10 tokens over 4 ranks.
enum class Partition {
  balanced,  ///< Contiguous shards of 3, 3, 2, 2, like `tensor_split`.
  chunk,     ///< 3, 3, 3, 1, like DTensor. The last shards may be empty.
  padded,    ///< 3, 3, 3, 3, with shard padding at the end.
  zigzag,    ///< Padded and split into 2W chunks; rank r owns chunks r and 2W - 1 - r.
  striped,   ///< Token t on rank t mod W.
};

/// Maps each local token index of one rank to its global index, or to `padding_index` (-1) for
/// shard padding.
using IndexMap = std::vector<int64_t>;
inline constexpr int64_t padding_index = -1;

/// Returns each rank's index map for a dimension of size `length`. Throws std::invalid_argument if
/// `length` < 0 or `world_size` < 1.
std::vector<IndexMap> index_maps(Partition partition, int64_t length, int world_size);

/// Returns each rank's index map, where rank `owners[t]` owns token t. Throws std::invalid_argument
/// for an owner outside [0, world_size).
std::vector<IndexMap> index_maps(std::span<const int64_t> owners, int world_size);

/// Returns the slices of `global_tensor` along `axis` that `map` selects, as a new contiguous
/// tensor whose shard padding is set to `fill`.
at::Tensor take_rows(const at::Tensor& global_tensor, int64_t axis, const IndexMap& map,
                     double fill = 0);

/// Assembles the global CPU tensor, of size `length` along `axis`, from each rank's shard and index
/// map. Shard padding is dropped. An index without an owner is zero, and an index with several
/// owners is read from the lowest rank.
at::Tensor gather_rows(std::span<const at::Tensor> shards, int64_t axis,
                       std::span<const IndexMap> maps, int64_t length);

/// Converts `map` to a 1-D int64 tensor.
at::Tensor to_index_tensor(const IndexMap& map);

}  // namespace shardcheck
