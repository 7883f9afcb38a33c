#include "formulas.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <cmath>

namespace shardcheck::test {
namespace {

/// Returns `x` with fp64 leaf tensors as its differentiable inputs.
Sample make_leaf_sample(Sample x) {
  for (at::Tensor* input : x.list_differentiable_inputs()) {
    *input = input->to(at::kDouble).clone().requires_grad_();
  }
  return x;
}

/// Returns `x` as [batch, heads, seq_len, head_dim], LibTorch's layout.
at::Tensor to_bhsd(const at::Tensor& x, Layout layout) {
  const std::map<Layout, std::vector<int64_t>> orders = {{Layout::bshd, {0, 2, 1, 3}},
                                                         {Layout::sbhd, {1, 2, 0, 3}},
                                                         {Layout::bhsd, {0, 1, 2, 3}},
                                                         {Layout::thd, {0, 2, 1, 3}}};
  return (layout == Layout::thd ? x.unsqueeze(0) : x).permute(orders.at(layout));
}

/// Differentiates `out` [batch, heads, seq_len, v_head_dim]. `lse` is [batch, heads, seq_len].
AttentionResult run_backward(const Sample& leaves, const at::Tensor& out, const at::Tensor& lse) {
  const Layout layout = leaves.options.layout;
  out.backward(to_bhsd(leaves.dout, layout).to(at::kDouble));
  const auto get_grad = [](const at::Tensor& x) { return x.defined() ? x.grad() : x; };
  return {from_bshd(out.detach().transpose(1, 2), layout),
          layout == Layout::thd ? lse.detach()[0] : lse.detach(),
          get_grad(leaves.q),
          get_grad(leaves.k),
          get_grad(leaves.v),
          get_grad(leaves.options.bias),
          get_grad(leaves.options.sinks)};
}

AttentionResult run_flash_kernel(const Sample& sample) {
  const Sample x = make_leaf_sample(sample);
  const Layout layout = x.options.layout;
  const auto [out, lse] = at::_scaled_dot_product_flash_attention_for_cpu(
      to_bhsd(x.q, layout), to_bhsd(x.k, layout), to_bhsd(x.v, layout), 0, x.options.mask.causal,
      {}, x.options.scale);
  return run_backward(x, out, lse);
}

/// Runs scaled_dot_product_attention with masks and rotations from the formulas. It has no softcap,
/// so the softcap's change to each score is added to its mask.
AttentionResult run_sdpa(const Sample& sample) {
  const Sample x = make_leaf_sample(sample);
  const AttentionOptions& options = x.options;
  at::Tensor q = to_bhsd(x.q, options.layout);
  at::Tensor k = to_bhsd(x.k, options.layout);
  at::Tensor v = to_bhsd(x.v, options.layout);
  if (const std::optional<Rope>& rope = options.rope) {
    q = apply_rotation_matrices(q.transpose(1, 2), *rope, compute_expected_q_positions(x))
            .transpose(1, 2);
    k = apply_rotation_matrices(k.transpose(1, 2), *rope, compute_expected_kv_positions(x))
            .transpose(1, 2);
  }
  // A sink is an extra all-zero key whose bias is the sink. Without sinks that key is masked.
  k = at::constant_pad_nd(k, {0, 0, 0, 1});
  v = at::constant_pad_nd(v, {0, 0, 0, 1});
  const at::Tensor sinks =
      options.sinks.defined() ? options.sinks : at::full({1}, masked_score, at::kDouble);
  at::Tensor mask = compute_expected_bias(x);
  mask = at::cat(
      {mask, sinks.view({-1, 1, 1}).expand({x.shape.batch, x.shape.heads, q.size(2), 1})}, -1);

  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3))));
  const at::Tensor scores =
      scale * at::matmul(q, k.repeat_interleave(x.shape.heads / x.shape.kv_heads, 1).mT());
  if (options.softcap) {
    mask = mask + (*options.softcap * (scores / *options.softcap).tanh() - scores);
  }
  // Some LibTorch versions mishandle a negative scale, so its sign is moved to Q.
  const at::Tensor out = at::scaled_dot_product_attention(scale < 0 ? -q : q, k, v, mask, 0, false,
                                                          std::abs(scale), true);
  const at::Tensor lse = (scores + mask).detach().logsumexp(-1);
  for (int64_t batch = 0; batch < x.shape.batch; ++batch) {
    for (int64_t token = 0; token < x.shape.q_rows; ++token) {
      if (!find_query(x, batch, token)) {
        lse[batch].select(1, token).zero_();
      }
    }
  }
  return run_backward(x, out, lse);
}

TEST(LibTorch, FlashKernelMatchesTheReference) {
  for_each_simd_target([] {
    check_property(30, [] {
      const int64_t kv_heads = generate_int(1, 2);
      const int64_t head_dim = generate_int(1, 80);
      const Sample x = make_sample(
          {generate_int(1, 2), generate_int(1, 300), generate_int(1, 300),
           kv_heads * generate_int(1, 2), kv_heads, head_dim, head_dim},
          {.layout = static_cast<Layout>(generate_int(0, 2)),
           .scale = generate_int(0, 1) == 0 ? std::optional(0.3) : std::nullopt,
           .mask = {.causal = generate_int(0, 1) == 1, .align = MaskAlignment::top_left}},
          generate_int(0, 1000));
      EXPECT_TRUE(is_close(x.run_kernel(), run_flash_kernel(x)));
    });
  });
}

TEST(LibTorch, SdpaMatchesTheReferenceWithRandomOptions) {
  check_property(300, [] {
    const Sample x = generate_sample({.max_seq_len = 20});
    if (x.shape.q_rows == 0) {
      EXPECT_TRUE(x.run_kernel().dk.eq(0).all().item<bool>());
      return;
    }
    const AttentionResult expected = run_sdpa(x);
    EXPECT_TRUE(is_close(x.run_kernel(), expected));
    EXPECT_TRUE(is_close(x.run_naive(), expected));
  });
}

}  // namespace
}  // namespace shardcheck::test
