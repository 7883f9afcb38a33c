#include <shardcheck/gtest.h>

// Each rank all-gathers the keys and values, and slices off the shard padding.
at::Tensor my_attention(const shardcheck::Shard& x) {
  const auto gather_kv = [&](const at::Tensor& shard) {  // [batch, seq_len, heads, head_dim]
    std::vector<at::Tensor> inputs = {shard};
    std::vector<std::vector<at::Tensor>> outputs = {
        shard.repeat({x.group->getSize(), 1, 1, 1, 1}).unbind()};
    x.group->allgather(outputs, inputs)->wait();
    return at::cat(outputs[0], 1).slice(1, 0, x.max_seqlen_kv()).transpose(1, 2);
  };
  const at::Tensor k = gather_kv(x.k), v = gather_kv(x.v);
  return at::scaled_dot_product_attention(x.q.transpose(1, 2), k, v).transpose(1, 2);
}

SHARDCHECK_SUITE(MyAttention, my_attention, {.partition = shardcheck::Partition::padded});

TEST(MyAttention, OddLength) {
  EXPECT_TRUE(shardcheck::matches_reference(my_attention, {.seq_lens = {13}, .mesh = 4}));
}
