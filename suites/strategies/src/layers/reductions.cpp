#include "collectives.h"

#include <shardcheck/strategies/gradient.h>
#include <shardcheck/strategies/reductions.h>

#include <ATen/ops/cat.h>

#include <algorithm>

namespace shardcheck::strategies {
namespace {

at::Tensor sum_over_group(const at::Tensor& x, const ProcessGroupPtr& group) {
  std::vector sum = {x.detach().clone(at::MemoryFormat::Contiguous)};
  group->allreduce(sum)->wait();
  return sum[0];
}

}  // namespace

at::Tensor all_reduce(const at::Tensor& x, const ProcessGroupPtr& group) {
  if (group->getSize() == 1) {
    return x;
  }
  return attach_backward(sum_over_group(x, group), {x},
                         [](const at::Tensor& grad) { return std::vector{grad}; });
}

at::Tensor sum_gradient(const at::Tensor& x, const ProcessGroupPtr& group) {
  if (group->getSize() == 1) {
    return x;
  }
  return attach_backward(x.detach(), {x}, [group](const at::Tensor& grad) {
    return std::vector{sum_over_group(grad, group)};
  });
}

at::Tensor reduce_scatter(const at::Tensor& x, const ProcessGroupPtr& group,
                          const AxisSplit& split) {
  if (group->getSize() == 1) {
    return x;
  }
  // Shards are sent padded to the largest, because some backends require equal sizes.
  std::vector<at::Tensor> chunks =
      x.detach().transpose(0, split.axis).split_with_sizes(split.sizes);
  for (at::Tensor& chunk : chunks) {
    chunk = pad_to_size(chunk, 0, std::ranges::max(split.sizes));
  }
  const at::Tensor sum = x.new_empty(chunks[0].sizes());
  reduce_scatter_single(group, sum, at::cat(chunks).contiguous());
  const at::Tensor local = sum.narrow(0, 0, split.sizes[group->getRank()]).transpose(0, split.axis);
  return attach_backward(local, {x}, [group, split](const at::Tensor& grad) {
    return std::vector{all_gather(grad, group, split)};
  });
}

}  // namespace shardcheck::strategies
