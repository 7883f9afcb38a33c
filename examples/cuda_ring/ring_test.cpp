#include "ring.h"

#include <shardcheck/gtest.h>
#include <shardcheck/nccl_sim.h>

#include <vector>

at::Tensor ring(const shardcheck::Shard& x) {
  std::vector<int> shard_offsets = {0};
  for (const auto& tokens : x.plan->q.ranks) {
    shard_offsets.push_back(shard_offsets.back() + static_cast<int>(tokens.size()));
  }
  // In [tokens, batch, heads, head_dim], the batch dimension folds into the heads.
  const int heads = x.q.size(1) * x.q.size(2);
  const int head_dim = x.q.size(3);
  at::Tensor out = x.q.new_empty(x.q.sizes());
  const at::Tensor workspace = x.q.new_empty({shard_offsets[1], heads, 2 + 4 * head_dim});
  ring_attention({.q = x.q.data_ptr<float>(),
                  .k = x.k.data_ptr<float>(),
                  .v = x.v.data_ptr<float>(),
                  .out = out.data_ptr<float>(),
                  .workspace = workspace.data_ptr<float>(),
                  .shard_offsets = shard_offsets.data(),
                  .heads = heads,
                  .head_dim = head_dim,
                  .scale = static_cast<float>(x.scale()),
                  .causal = x.case_.mask.causal},
                 shardcheck::nccl_comm(x.group));
  return out;
}

SHARDCHECK_SUITE(Ring, ring,
                 {.layouts = {shardcheck::Layout::sbhd},
                  .dtypes = {at::kFloat},
                  .masks = {shardcheck::MaskKind::none, shardcheck::MaskKind::causal},
                  .scale = true,
                  .min_gpus = RING_GPUS});
