#include <shardcheck/strategies/decode.h>

#include <ATen/ops/cat.h>

#include <algorithm>
#include <functional>
#include <stdexcept>

namespace shardcheck::strategies {

Partial Decode::attend(const Shard& x, const ShardedQkv& qkv) {
  if (x.case_.backward) {
    throw std::invalid_argument("backward must be false, got true: decode is forward only");
  }
  if (std::ranges::adjacent_find(qkv.q_indices, std::not_equal_to()) != qkv.q_indices.end()) {
    throw std::invalid_argument(
        "replicate_q must be true, got false: decode needs all queries on every rank");
  }
  AttentionBlock block = qkv.make_block(qkv.k, qkv.v, qkv.kv_indices[qkv.get_rank()]);
  block.has_sinks = qkv.get_rank() == 0;
  const std::vector<Partial> partials = gather_partials(qkv.group, forward(block));
  const Partial result =
      *std::ranges::fold_left_first(partials, std::bind_front(&Decode::merge, this));
  return {result.out.to(qkv.q.scalar_type()), result.lse};
}

std::vector<Partial> Decode::gather_partials(const ProcessGroupPtr& group, const Partial& local) {
  const at::Tensor packed = at::cat({local.out, local.lse.unsqueeze(-1)}, -1).unsqueeze(0);
  const at::Tensor gathered = all_gather(packed, group, {0, SplitSizes(group->getSize(), 1)});
  const auto outs = gathered.slice(-1, 0, -1).unbind();
  const auto lses = gathered.select(-1, -1).unbind();
  std::vector<Partial> partials(outs.size());
  for (size_t rank = 0; rank < outs.size(); ++rank) {
    partials[rank] = {outs[rank], lses[rank]};
  }
  return partials;
}

}  // namespace shardcheck::strategies
