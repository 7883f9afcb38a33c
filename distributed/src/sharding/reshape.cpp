// A reshape preserves each element's row-major index i. A mesh axis assigns element i to the
// coordinate owners[i / stride % n], so the new shape has an equivalent placement exactly if that
// function depends on only one of its dimensions.

#include <shardcheck/distributed/reshape.h>

#include "sharding/dimension_split.h"

#include <c10/util/accumulate.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <format>
#include <numeric>
#include <stdexcept>

namespace shardcheck {
namespace {

using sharding::DimensionSplit;
using TensorShape = std::vector<int64_t>;
using Owners = std::vector<int64_t>;

/// A finer split, which may give a simpler placement, is tried up to this block count.
constexpr int64_t max_blocks_to_simplify = 1 << 20;

/// The term i / stride % n of the row-major index i.
struct IndexFactor {
  int64_t stride = 1;
  int64_t n = 1;

  int64_t get_period() const { return stride * n; }
};

IndexFactor make_index_factor(const TensorShape& shape, int64_t dim) {
  return {c10::multiply_integers(shape.begin() + dim + 1, shape.end()), shape[dim]};
}

IndexFactor make_index_factor(const TensorShape& shape, const DimensionSplit& split) {
  return {make_index_factor(shape, split.dim).stride * split.inner, split.n};
}

/// Returns the split of `dim` that covers the overlap of `factor` with that dimension, if any.
std::optional<DimensionSplit> find_overlap(const IndexFactor& factor, const TensorShape& shape,
                                           int64_t dim) {
  const IndexFactor dim_factor = make_index_factor(shape, dim);
  const int64_t stride = std::lcm(factor.stride, dim_factor.stride);
  const int64_t period = std::gcd(factor.get_period(), dim_factor.get_period());
  // An overlap of one block does not identify a dimension, unless both factors have size 1.
  if (period % stride != 0 || (period == stride && (factor.n > 1 || dim_factor.n > 1))) {
    return {};
  }
  return DimensionSplit{dim, dim_factor.get_period() / period, period / stride,
                        stride / dim_factor.stride};
}

/// Returns the owner of each block of `split`, as a coordinate on its last mesh axis, or
/// std::nullopt if a shard has padding.
std::optional<Owners> compute_owners(const DimensionSplit& split, const Mesh& mesh) {
  const std::vector<IndexMap> shards = sharding::partition_dimension(split, mesh);
  const int axis_size = get_axis_size(mesh, split.axes.back()->axis);
  Owners owners(split.n);
  for (size_t shard_index = 0; shard_index < shards.size(); ++shard_index) {
    for (const int64_t block : shards[shard_index]) {
      if (block == padding_index) {
        return {};
      }
      owners[block] = static_cast<int64_t>(shard_index % axis_size);
    }
  }
  return owners;
}

/// Returns whether `fine` equals `coarse` with each entry repeated `repeat_count` times, then
/// tiled.
bool expands_to(const Owners& coarse, int64_t repeat_count, const Owners& fine) {
  for (size_t block = 0; block < fine.size(); ++block) {
    if (fine[block] != coarse[block / repeat_count % coarse.size()]) {
      return false;
    }
  }
  return true;
}

/// Propagates a sharding to a new shape, one mesh axis at a time.
class ReshapePropagator {
 public:
  ReshapePropagator(const Sharding& from, const TensorShape& shape)
      : source_(from), shape_(shape) {}

  ReshapeResult propagate_placement() {
    const auto splits = sharding::list_dimension_splits(source_.shape(), source_.placement().axes);
    for (const AxisPlacement& axis : source_.placement().axes) {
      if (axis.kind == AxisPlacement::partial_sum) {
        axes_.push_back(axis);
      }
      for (const DimensionSplit& split : splits) {
        if (std::ranges::contains(split.axes, &axis) && !propagate_axis(split, axis)) {
          return {.reason = reason_};
        }
      }
    }
    return {.placement = Placement{std::move(axes_)}};
  }

 private:
  bool propagate_axis(const DimensionSplit& split, const AxisPlacement& axis) {
    const std::optional<Owners> final_owners = compute_owners(split, source_.mesh());
    if (!final_owners) {
      return propagate_padded_axis(split, axis);
    }
    DimensionSplit prefix_split = split;
    prefix_split.axes.erase(std::ranges::find(prefix_split.axes, &axis) + 1,
                            prefix_split.axes.end());
    const auto owners =
        split.axes.back() == &axis ? final_owners : compute_owners(prefix_split, source_.mesh());
    if (!owners) {
      return reject_axis(
          axis, "adds shard padding that a later mesh axis drops, which cannot be propagated");
    }
    return propagate_owners(make_index_factor(source_.shape(), split), *owners, axis);
  }

  bool propagate_owners(const IndexFactor& factor, const Owners& owners,
                        const AxisPlacement& axis) {
    const bool has_single_owner = std::ranges::count(owners, owners[0]) == factor.n;
    for (int64_t dim = 0; dim < std::ssize(shape_); ++dim) {
      const std::optional<DimensionSplit> split = find_overlap(factor, shape_, dim);
      if (!split || (has_single_owner && is_padded(dim))) {
        continue;
      }
      const int64_t repeat_count = make_index_factor(shape_, *split).stride / factor.stride;
      Owners coarse(split->n);
      for (int64_t block = 0; block < split->n; ++block) {
        coarse[block] = owners[block * repeat_count];
      }
      if (expands_to(coarse, repeat_count, owners)) {
        return add_shard_placement(*split, coarse, axis);
      }
    }
    if (!has_single_owner) {
      return reject_axis(axis, format_misalignment(factor, owners));
    }
    if (shape_.empty()) {
      return get_axis_size(source_.mesh(), axis.axis) == 1 ||
             reject_axis(axis, "is empty on some ranks, and a scalar cannot be empty");
    }
    return add_shard_placement({.inner = shape_[0]}, {owners[0]}, axis);
  }

  /// Adds the simplest shard placement of `split` that produces `owners`.
  bool add_shard_placement(const DimensionSplit& split, const Owners& owners,
                           const AxisPlacement& axis) {
    if (is_padded(split.dim)) {
      return reject_shared_padding(axis, split.dim);
    }
    axes_.push_back({axis.axis, AxisPlacement::shard, split.dim});
    for (const Partition partition : {axis.spec.partition, Partition::balanced, Partition::chunk,
                                      Partition::striped, Partition::zigzag}) {
      for (const auto& [outer, inner] : {std::pair<int64_t, int64_t>(1, 1),
                                         {split.outer, 1},
                                         {1, split.inner},
                                         {split.outer, split.inner}}) {
        if (shape_[split.dim] / outer / inner > std::max(split.n, max_blocks_to_simplify)) {
          continue;
        }
        axes_.back().spec = {partition, outer, inner};
        const auto candidate_owners = compute_owners(get_last_split(), source_.mesh());
        if (candidate_owners && expands_to(owners, split.inner / inner, *candidate_owners)) {
          return true;
        }
      }
    }
    axes_.back().spec = {.outer = split.outer, .inner = split.inner, .owners = owners};
    return true;
  }

  /// Propagates a split with shard padding, which has no owner. The entire split moves to one new
  /// dimension, if its partitions produce the same indices there.
  bool propagate_padded_axis(const DimensionSplit& source_split, const AxisPlacement& axis) {
    const IndexFactor factor = make_index_factor(source_.shape(), source_split);
    const auto shards = sharding::partition_dimension(source_split, source_.mesh());
    const bool has_explicit_owners = std::ranges::any_of(
        source_split.axes, [](const AxisPlacement* other) { return !other->spec.owners.empty(); });
    for (int64_t dim = 0; dim < std::ssize(shape_); ++dim) {
      std::optional<DimensionSplit> split = find_overlap(factor, shape_, dim);
      if (!split || make_index_factor(shape_, *split).get_period() != factor.get_period() ||
          (split->n != source_split.n && has_explicit_owners)) {
        continue;
      }
      split->axes = source_split.axes;
      const auto has_same_indices = [&](const IndexMap& coarse, const IndexMap& fine) {
        return sharding::expand_index_map(coarse, 1, split->n, source_split.n / split->n) == fine;
      };
      if (!std::ranges::equal(sharding::partition_dimension(*split, source_.mesh()), shards,
                              has_same_indices)) {
        continue;
      }
      const auto is_shard_of_dim = [&](const AxisPlacement& other) {
        return other.kind == AxisPlacement::shard && other.dim == dim;
      };
      if (&axis == source_split.axes.front() && std::ranges::any_of(axes_, is_shard_of_dim)) {
        return reject_shared_padding(axis, dim);
      }
      padded_dims_.push_back(dim);
      const ShardSpec spec = {axis.spec.partition, split->outer, split->inner, axis.spec.owners};
      axes_.push_back({axis.axis, AxisPlacement::shard, dim, spec});
      return true;
    }
    return reject_axis(
        axis,
        std::format("has shard padding that is not aligned to the slices of any dimension of {}",
                    shape_));
  }

  /// Explains why `owners`, which has at least two distinct values, depends on several dimensions.
  std::string format_misalignment(const IndexFactor& factor, const Owners& owners) const {
    // Find the innermost dimension whose extent contains a full period of `owners`.
    const auto repeats_within = [&](int64_t dim) {
      const int64_t period =
          std::gcd(factor.get_period(), make_index_factor(shape_, dim).get_period());
      return period % factor.stride == 0 &&
             expands_to({owners.begin(), owners.begin() + period / factor.stride}, 1, owners);
    };
    int64_t dim = std::ssize(shape_) - 1;
    while (!repeats_within(dim)) {
      --dim;
    }
    const int64_t slice_size = make_index_factor(shape_, dim).stride;
    int64_t block = 1;
    while (block < factor.n &&
           (owners[block] == owners[block - 1] || block * factor.stride % slice_size == 0)) {
      ++block;
    }
    // If every shard boundary in the first period is aligned, the period itself is misaligned.
    int64_t boundary = block * factor.stride;
    if (block == factor.n && owners.back() == owners.front()) {
      boundary += (std::ranges::adjacent_find(owners, std::not_equal_to()) - owners.begin() + 1) *
                  factor.stride;
    }
    return std::format(
        "has a shard boundary at element {}, inside a slice of {} elements along dimension {} of "
        "{}, and does not split all slices identically",
        boundary, slice_size, dim, shape_);
  }

  /// Returns the split that contains the most recently added mesh axis.
  DimensionSplit get_last_split() const {
    std::vector<DimensionSplit> splits = sharding::list_dimension_splits(shape_, axes_);
    return std::move(*std::ranges::find(
        splits, &axes_.back(), [](const DimensionSplit& split) { return split.axes.back(); }));
  }

  bool is_padded(int64_t dim) const { return std::ranges::contains(padded_dims_, dim); }

  bool reject_shared_padding(const AxisPlacement& axis, int64_t dim) {
    return reject_axis(axis, std::format("would share dimension {} of {} with another mesh axis, "
                                         "and one of the two adds shard padding",
                                         dim, shape_));
  }

  bool reject_axis(const AxisPlacement& axis, const std::string& reason) {
    reason_ = std::format("the shard of dimension {}{} {}", axis.dim,
                          axis.axis.empty() ? "" : " over " + axis.axis, reason);
    return false;
  }

  const Sharding& source_;
  const TensorShape& shape_;
  std::vector<AxisPlacement> axes_;
  std::vector<int64_t> padded_dims_;
  std::string reason_;
};

}  // namespace

std::vector<int64_t> resolve_shape(const std::vector<int64_t>& from, std::vector<int64_t> shape) {
  const int64_t element_count = c10::multiply_integers(from);
  const auto inferred_size = std::ranges::find(shape, -1);
  int64_t known_product = 1;
  bool is_valid = true;
  for (auto size = shape.begin(); size != shape.end(); ++size) {
    if (is_valid && size != inferred_size) {
      is_valid = *size >= 0 && !c10::mul_overflows(known_product, *size, &known_product);
    }
  }
  const bool can_match = inferred_size == shape.end()
                             ? known_product == element_count
                             : known_product > 0 && element_count % known_product == 0;
  if (!is_valid || !can_match) {
    throw std::invalid_argument(
        std::format("reshape: shape must resolve to the {} elements of {}, got {}", element_count,
                    from, shape));
  }
  if (inferred_size != shape.end()) {
    *inferred_size = element_count / known_product;
  }
  return shape;
}

ReshapeResult reshaped(const Sharding& from, std::vector<int64_t> shape) {
  shape = resolve_shape(from.shape(), std::move(shape));
  if (shape == from.shape()) {
    return {.placement = from.placement()};
  }
  if (std::ranges::contains(shape, 0)) {
    // An empty tensor needs no communication, so drop its shard placements.
    Placement placement = from.placement();
    std::erase_if(placement.axes,
                  [](const auto& axis) { return axis.kind == AxisPlacement::shard; });
    return {.placement = placement};
  }
  return ReshapePropagator(from, shape).propagate_placement();
}

}  // namespace shardcheck
