#include <shardcheck/strategies/all_gather.h>

#include <ATen/ops/cat.h>

namespace shardcheck::strategies {

Partial AllGather::attend(const Shard& /*x*/, const ShardedQkv& qkv) {
  const at::Tensor gathered = gather_kv(qkv, at::cat({qkv.k, qkv.v}, -1));
  const auto kv = gathered.split_with_sizes({qkv.k.size(-1), qkv.v.size(-1)}, -1);
  return attend_locally(qkv.make_block(kv[0], kv[1], concatenate_index_maps(qkv.kv_indices)));
}

at::Tensor AllGather::gather_kv(const ShardedQkv& qkv, const at::Tensor& kv) {
  return all_gather(kv, qkv.group, {sequence_axis, get_shard_sizes(qkv.kv_indices)});
}

}  // namespace shardcheck::strategies
