#include <shardcheck/strategies/ulysses_padded.h>

namespace shardcheck::strategies {
namespace {

/// Splits `indices`, a CPU int64 tensor, into `world_size` maps of equal size.
std::vector<IndexMap> split_indices(const at::Tensor& indices, int world_size) {
  const int64_t shard_size = indices.numel() / world_size;
  const int64_t* data = indices.const_data_ptr<int64_t>();
  std::vector<IndexMap> maps(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    maps[rank].assign(data + rank * shard_size, data + (rank + 1) * shard_size);
  }
  return maps;
}

}  // namespace

Partial UlyssesPadded::attend(const Shard& x, const ShardedQkv& qkv) {
  // The model assumes that every shard has the local size, and has no padding logic.
  const ModelFunction model = [&](const NamedTensors& padded) {
    const int world_size = qkv.get_world_size();
    ShardedQkv padded_qkv = {
        {padded.at("q"), padded.at("k"), padded.at("v")}, qkv.group, qkv.problem};
    padded_qkv.q_indices = split_indices(padded.at("q_indices"), world_size);
    padded_qkv.kv_indices = split_indices(padded.at("kv_indices"), world_size);
    padded_qkv.first_head = qkv.first_head;
    const ShardSizes token_counts = {SplitSizes(world_size, padded_qkv.q.size(sequence_axis)),
                                     SplitSizes(world_size, padded_qkv.k.size(sequence_axis))};
    return NamedTensors{{"out", attend_by_heads(x, padded_qkv, token_counts)}};
  };
  NamedTensors inputs = {{"q", qkv.q}, {"k", qkv.k}, {"v", qkv.v}};
  inputs["q_indices"] = to_index_tensor(concatenate_index_maps(qkv.q_indices));
  inputs["kv_indices"] = to_index_tensor(concatenate_index_maps(qkv.kv_indices));
  const PaddingPlan plan = make_padding_plan(exchange_shard_sizes(x, qkv));
  return {call_padded(model, plan, qkv.group, inputs).at("out")};
}

PaddingPlan UlyssesPadded::make_padding_plan(const ShardSizes& token_counts) {
  return {.inputs = {{"q", sequence_axis, "q", Held::shard},
                     {"k", sequence_axis, "kv", Held::shard},
                     {"v", sequence_axis, "kv", Held::shard},
                     {"q_indices", 0, "q", Held::whole, Fill::no_token},
                     {"kv_indices", 0, "kv", Held::whole, Fill::no_token}},
          .outputs = {{"out", sequence_axis, "q", Held::shard}},
          .shard_sizes = {{"q", token_counts.q}, {"kv", token_counts.kv}}};
}

}  // namespace shardcheck::strategies
