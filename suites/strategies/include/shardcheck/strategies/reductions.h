#pragma once

#include <shardcheck/strategies/exchange.h>

// Differentiable reductions for tensor parallelism. A replicated tensor has a replicated gradient.
namespace shardcheck::strategies {

/// Sums `x` over `group`. The backward pass is the identity.
at::Tensor all_reduce(const at::Tensor& x, const ProcessGroupPtr& group);

/// Returns `x` unchanged. The backward pass all-reduces its gradient over `group`.
at::Tensor sum_gradient(const at::Tensor& x, const ProcessGroupPtr& group);

/// Sums `x` over `group` and returns the local shard of `split`. The gradient is an all-gather.
at::Tensor reduce_scatter(const at::Tensor& x, const ProcessGroupPtr& group,
                          const AxisSplit& split);

}  // namespace shardcheck::strategies
