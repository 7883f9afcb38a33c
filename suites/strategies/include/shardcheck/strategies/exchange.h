#pragma once

#include <shardcheck/distributed/rank.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace shardcheck::strategies {

/// The shard size of each rank of a group.
using SplitSizes = std::vector<int64_t>;

/// Splits `total` as evenly as possible: 10 over `world_size` 4 gives 3, 3, 2, 2.
SplitSizes make_balanced_sizes(int64_t total, int world_size);

/// A tensor axis (>= 0) that is split into contiguous shards of any size, in rank order.
struct AxisSplit {
  int64_t axis = 0;
  SplitSizes sizes;
};

/// Reshards `x` from the split `from` to the split `to`. Differentiable.
///
///     // On rank 0 of 2: [batch, 3 heads, 5 tokens, d] -> [batch, 2 heads, 9 tokens, d]
///     all_to_all(x, group, {.axis = 2, .sizes = {5, 4}}, {.axis = 1, .sizes = {2, 1}});
at::Tensor all_to_all(const at::Tensor& x, const ProcessGroupPtr& group, const AxisSplit& from,
                      const AxisSplit& to);

/// Gathers the shards `x` of `split` into the global tensor. The gradient is a reduce-scatter.
/// Shards are sent padded to the largest, because some backends require equal sizes.
at::Tensor all_gather(const at::Tensor& x, const ProcessGroupPtr& group, const AxisSplit& split);

/// Pads the end of `axis` of `x` with `fill`, up to `size`. Differentiable.
at::Tensor pad_to_size(const at::Tensor& x, int64_t axis, int64_t size, double fill = 0);

/// Returns the indices of the non-padding entries after every shard is padded to the largest:
/// `sizes` 2, 1, 1 gives 0, 1, 2, 4.
at::Tensor get_valid_indices(const SplitSizes& sizes, at::Device device);

/// An asynchronous send and receive. Neither buffer may be accessed before `wait` returns.
struct PendingTransfer {
  at::Tensor outgoing;
  at::Tensor incoming;
  std::vector<c10::intrusive_ptr<c10d::Work>> works;

  /// Starts sending `outgoing` to `peer`, unless it is empty.
  void start_send(const ProcessGroupPtr& group, int peer);
  /// Starts receiving `incoming` from `peer`, unless it is empty.
  void start_receive(const ProcessGroupPtr& group, int peer);
  /// Waits for both operations and returns `incoming`.
  at::Tensor wait() const;
};

}  // namespace shardcheck::strategies
