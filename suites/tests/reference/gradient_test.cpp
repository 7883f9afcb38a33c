#include "samples.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace shardcheck::test {
namespace {

/// Estimates the derivative of sum(out * dout) along `direction` of `input`, a tensor of `x`.
double estimate_derivative(Sample& x, at::Tensor& input, const at::Tensor& direction) {
  constexpr double step = 2e-4;
  const at::Tensor original = input;
  const auto compute_loss = [&](double steps) {
    input = original + steps * step * direction;
    const at::Tensor out = attention(x.make_problem(), x.q, x.k, x.v).out;
    input = original;
    return (out * x.dout).sum().item<double>();
  };
  // A five-point stencil, whose error is O(step^4).
  return (8 * (compute_loss(1) - compute_loss(-1)) - (compute_loss(2) - compute_loss(-2))) /
         (12 * step);
}

/// Returns the gradients in the order of Sample::list_differentiable_inputs.
std::vector<at::Tensor> list_gradients(const AttentionResult& result) {
  std::vector<at::Tensor> gradients = {result.dq, result.dk, result.dv, result.dbias,
                                       result.dsinks};
  std::erase_if(gradients, [](const at::Tensor& x) { return !x.defined(); });
  return gradients;
}

TEST(Gradients, MatchFiniteDifferencesAlongRandomDirections) {
  check_property(200, [] {
    Sample x = generate_sample({.max_seq_len = 20, .max_head_dim = 8, .vary_storage = false});
    at::manual_seed(generate_int(0, 1000));
    const std::vector<at::Tensor*> inputs = x.list_differentiable_inputs();
    const std::vector<at::Tensor> gradients = list_gradients(x.run_kernel());
    for (size_t n = 0; n < inputs.size(); ++n) {
      const at::Tensor direction = at::randn_like(*inputs[n]);
      const auto derivative = (gradients.at(n) * direction).sum().item<double>();
      const double estimate = estimate_derivative(x, *inputs[n], direction);
      EXPECT_NEAR(derivative, estimate, 1e-8 * (1 + std::abs(derivative))) << "input " << n;
    }
  });
}

TEST(Gradients, MatchFiniteDifferencesInEveryElement) {
  at::manual_seed(0);
  Sample x = make_sample({2, 3, 4, 4, 2, 4, 3},
                         {.q = {.lens = {3, 2}},
                          .kv = Lengths{.lens = {4, 3}},
                          .softcap = 2,
                          .mask = {.causal = true, .align = MaskAlignment::bottom_right},
                          .bias = at::randn({4, 3, 4}, at::kDouble),
                          .alibi_slopes = at::rand({4}),
                          .sinks = at::randn({4}, at::kDouble),
                          .rope = Rope{.offset = 5}});
  const std::vector<at::Tensor*> inputs = x.list_differentiable_inputs();
  for (size_t n = 0; n < inputs.size(); ++n) {
    const at::Tensor estimate = at::zeros_like(*inputs[n]);
    for (int64_t element = 0; element < estimate.numel(); ++element) {
      const at::Tensor direction = at::zeros_like(estimate);
      direction.view(-1)[element] = 1;
      estimate.view(-1)[element] = estimate_derivative(x, *inputs[n], direction);
    }
    EXPECT_TRUE(is_close(list_gradients(x.run_kernel()).at(n), estimate, 1e-9)) << "input " << n;
    EXPECT_TRUE(is_close(list_gradients(x.run_naive()).at(n), estimate, 1e-9)) << "input " << n;
  }
}

}  // namespace
}  // namespace shardcheck::test
