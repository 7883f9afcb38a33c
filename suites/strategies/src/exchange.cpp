#include "collectives.h"

#include <shardcheck/distributed/partition.h>
#include <shardcheck/strategies/exchange.h>
#include <shardcheck/strategies/gradient.h>

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <c10/core/WrapDimMinimal.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>

namespace shardcheck::strategies {
namespace {

at::DimVector replace_axis_size(at::IntArrayRef sizes, int64_t axis, int64_t size) {
  at::DimVector shape(sizes);
  shape[c10::maybe_wrap_dim(axis, std::ssize(sizes))] = size;
  return shape;
}

at::Tensor reshard_tensor(const at::Tensor& x, const ProcessGroupPtr& group, const AxisSplit& from,
                          const AxisSplit& to) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  // With `to.axis` outermost, each peer's data is a contiguous range of the send buffer.
  const at::Tensor outgoing = x.transpose(0, to.axis).contiguous();
  const int64_t concat_axis = from.axis == 0 ? to.axis : from.axis;
  const at::DimVector local_shape =
      replace_axis_size(outgoing.sizes(), 0, to.sizes[group->getRank()]);

  SplitSizes send_counts;
  SplitSizes receive_counts;
  for (int peer = 0; peer < group->getSize(); ++peer) {
    send_counts.push_back(
        c10::multiply_integers(replace_axis_size(outgoing.sizes(), 0, to.sizes[peer])));
    receive_counts.push_back(
        c10::multiply_integers(replace_axis_size(local_shape, concat_axis, from.sizes[peer])));
  }
  const at::Tensor received = x.new_empty(c10::sum_integers(receive_counts));
  all_to_all_single(group, received, outgoing.view(-1), receive_counts, send_counts);

  std::vector<at::Tensor> chunks;
  int64_t offset = 0;
  for (int peer = 0; peer < group->getSize(); ++peer) {
    const at::DimVector shape = replace_axis_size(local_shape, concat_axis, from.sizes[peer]);
    chunks.push_back(received.as_strided(shape, c10::contiguous_strides(shape), offset));
    offset += receive_counts[peer];
  }
  return at::cat(chunks, concat_axis).transpose(0, to.axis);
}

/// All-gathers equal shards along axis 0. Differentiable.
at::Tensor gather_equal_shards(const at::Tensor& x, const ProcessGroupPtr& group) {
  const at::Tensor gathered =
      x.new_empty(replace_axis_size(x.sizes(), 0, x.size(0) * group->getSize()));
  all_gather_single(group, gathered, x.detach().contiguous());
  return attach_backward(gathered, {x}, [group](const at::Tensor& grad) {
    const at::Tensor sum =
        grad.new_empty(replace_axis_size(grad.sizes(), 0, grad.size(0) / group->getSize()));
    reduce_scatter_single(group, sum, grad.contiguous());
    return std::vector{sum};
  });
}

}  // namespace

SplitSizes make_balanced_sizes(int64_t total, int world_size) {
  SplitSizes sizes(world_size, total / world_size);
  std::fill_n(sizes.begin(), total % world_size, total / world_size + 1);
  return sizes;
}

at::Tensor all_to_all(const at::Tensor& x, const ProcessGroupPtr& group, const AxisSplit& from,
                      const AxisSplit& to) {
  if (group->getSize() == 1) {
    return x;
  }
  // An all-to-all permutes elements, so its gradient is the inverse all-to-all.
  return attach_backward(reshard_tensor(x, group, from, to), {x}, [=](const at::Tensor& grad) {
    return std::vector{reshard_tensor(grad, group, to, from)};
  });
}

at::Tensor all_gather(const at::Tensor& x, const ProcessGroupPtr& group, const AxisSplit& split) {
  if (group->getSize() == 1) {
    return x;
  }
  const auto [min_size, max_size] = std::ranges::minmax(split.sizes);
  at::Tensor gathered =
      gather_equal_shards(pad_to_size(x.transpose(0, split.axis), 0, max_size), group);
  if (min_size < max_size) {
    gathered = gathered.index_select(0, get_valid_indices(split.sizes, x.device()));
  }
  return gathered.transpose(0, split.axis);
}

at::Tensor pad_to_size(const at::Tensor& x, int64_t axis, int64_t size, double fill) {
  if (x.size(axis) == size) {
    return x;
  }
  return at::cat({x, x.new_full(replace_axis_size(x.sizes(), axis, size - x.size(axis)), fill)},
                 axis);
}

at::Tensor get_valid_indices(const SplitSizes& sizes, at::Device device) {
  const int64_t max_size = std::ranges::max(sizes);
  IndexMap indices;
  for (size_t rank = 0; rank < sizes.size(); ++rank) {
    for (int64_t i = 0; i < sizes[rank]; ++i) {
      indices.push_back(rank * max_size + i);
    }
  }
  return to_index_tensor(indices).to(device);
}

void PendingTransfer::start_send(const ProcessGroupPtr& group, int peer) {
  if (outgoing.numel() > 0) {
    std::vector tensors = {outgoing};
    works.push_back(group->send(tensors, peer, /*tag=*/0));
  }
}

void PendingTransfer::start_receive(const ProcessGroupPtr& group, int peer) {
  if (incoming.numel() > 0) {
    std::vector tensors = {incoming};
    works.push_back(group->recv(tensors, peer, /*tag=*/0));
  }
}

at::Tensor PendingTransfer::wait() const {
  for (const auto& work : works) {
    work->wait();
  }
  return incoming;
}

}  // namespace shardcheck::strategies
