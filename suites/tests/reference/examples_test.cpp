// The examples of docs/reference.md.

#include "samples.h"

#include <shardcheck/reference/attention.h>
#include <shardcheck/reference/dense_mask.h>

#include <ATen/ATen.h>
#include <gtest/gtest.h>

namespace {

using shardcheck::test::is_close;

TEST(Examples, PackedCausalAttentionMatchesSampledRowsAndMask) {
  const at::Tensor q = at::randn({12, 8, 64}, at::kBFloat16);  // [tokens, heads, head_dim]
  const at::Tensor k = at::randn({12, 2, 64}, at::kBFloat16);
  const at::Tensor v = at::randn({12, 2, 64}, at::kBFloat16);
  const at::Tensor dout = at::randn_like(q);

  const shardcheck::AttentionOptions options = {.layout = shardcheck::Layout::thd,
                                                .q = {.cu_seqlens = {0, 5, 12}},
                                                .mask = {.causal = true},
                                                .rope = shardcheck::Rope{.theta = 5e5}};
  const shardcheck::AttentionResult ref = shardcheck::attention(q, k, v, options, dout);
  // ref.out, ref.lse, ref.dq, ref.dk and ref.dv are fp64.

  const shardcheck::Problem problem(shardcheck::attention_shape(options.layout, q, k, v), options);
  const at::Tensor rows = at::tensor({4, 5, 11}, at::kLong);
  const shardcheck::AttentionResult sampled =
      shardcheck::attention_rows(problem, rows, q, k, v, dout);

  const at::Tensor mask = shardcheck::boolean_mask(problem, rows);  // [1, 1, 3, 12]

  // The first token of a sequence attends only to itself.
  EXPECT_TRUE(is_close(ref.out[5], v[5].repeat_interleave(4, 0).to(at::kDouble)));
  EXPECT_TRUE(is_close(sampled.dq, ref.dq.index_select(0, rows)));
  EXPECT_TRUE(mask.sum(-1).equal(at::tensor({5, 1, 7}, at::kLong).view({1, 1, 3})));
}

}  // namespace
