// The error bound against LibTorch's fused kernels.
#include <shardcheck/calibration/soak.h>
#include <shardcheck/gtest.h>
#include <shardcheck/internal/compare_outputs.h>
#include <shardcheck/internal/compare_recordings.h>
#include <shardcheck/serialization.h>

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <print>
#include <random>

namespace shardcheck {
namespace {

enum class FusedKernel { flash, efficient, cudnn };

Case generate_case(std::mt19937_64& generator, FusedKernel kernel, int64_t max_seq_len) {
  const auto choose_one = [&]<typename T>(std::initializer_list<T> options) {
    return options.begin()[generator() % options.size()];
  };
  const auto generate_length = [&](int64_t max_length) {
    return 2 + static_cast<int64_t>(generator() % max_length);
  };
  const int64_t max_length =
      std::min<int64_t>(choose_one({4, 16, 70, 70, 300, 300, 1100, 4500}), max_seq_len);
  Case c = {.seq_lens = {generate_length(max_length)},
            .mesh = 1,
            .layout = Layout::bhsd,
            .dtype = choose_one({at::kBFloat16, at::kHalf,
                                 kernel == FusedKernel::efficient ? at::kFloat : at::kBFloat16}),
            .heads = max_length > 300 ? 1 : 2,
            .head_dim = choose_one({8, 16, 32, 64, 128}),
            .backward = true,
            .seed = generator() >> 32};
  c.mask.causal = choose_one({false, true});
  if (!c.mask.causal && choose_one({false, true})) {
    c.kv_lens = {generate_length(max_length)};
  }
  if (choose_one({false, false, true})) {
    c.scale = choose_one({1.0, 0.3, 0.01});
  }
  return c;
}

Output run_kernel(FusedKernel kernel, c10::Device device, const ShardingPlan& plan,
                  const GlobalInputs& inputs) {
  const auto make_leaf = [&](const at::Tensor& x) {
    return x.detach().to(device).requires_grad_();
  };
  const at::Tensor q = make_leaf(inputs.q), k = make_leaf(inputs.k), v = make_leaf(inputs.v);
  const bool causal = plan.case_.mask.causal;
  const double scale = plan.problem.get_scale();
  const auto get_out_and_lse = [](const auto& outputs) {
    return std::pair(std::get<0>(outputs), std::get<1>(outputs));
  };
  const auto [out, lse] =
      device.is_cpu() ? get_out_and_lse(at::_scaled_dot_product_flash_attention_for_cpu(
                            q, k, v, 0, causal, {}, scale))
      : kernel == FusedKernel::flash ? get_out_and_lse(at::_scaled_dot_product_flash_attention(
                                           q, k, v, 0, causal, false, scale))
      : kernel == FusedKernel::efficient
          ? get_out_and_lse(
                at::_scaled_dot_product_efficient_attention(q, k, v, {}, true, 0, causal, scale))
          : get_out_and_lse(at::_scaled_dot_product_cudnn_attention(q, k, v, {}, true, 0, causal,
                                                                    false, scale));
  const auto gradients = torch::autograd::grad({out}, {q, k, v}, {inputs.dout.to(device)});
  return {out.detach().cpu(), lse.detach().flatten(2).narrow(2, 0, q.size(2)).cpu(),
          gradients[0].cpu(), gradients[1].cpu(), gradients[2].cpu()};
}

/// Compares the kernel on adversarial and stress inputs, and prints its largest error ratios.
void expect_no_false_positive(FusedKernel kernel, c10::Device device, const Contract& contract,
                              int case_count, int64_t max_seq_len) {
  std::mt19937_64 generator(GTEST_FLAG_GET(random_seed));
  ErrorRatios max_ratios;
  int run_count = 0;
  for (int n = 0; n < case_count; ++n) {
    const ShardingPlan plan = make_plan(generate_case(generator, kernel, max_seq_len));
    std::vector<std::string> input_names = calibration::list_stress_input_names();
    std::ranges::copy(list_input_names(plan, contract), std::back_inserter(input_names));
    for (const std::string& name : input_names) {
      const GlobalInputs inputs = calibration::make_soak_inputs(plan, name);
      const AttentionResult reference = compute_reference(plan, inputs);
      const auto rank_outputs = split_output(plan, run_kernel(kernel, device, plan, inputs));
      if (const auto mismatch = compare_outputs(plan, contract, inputs, reference, rank_outputs)) {
        ADD_FAILURE() << name << ": " << to_text(plan.case_) << "\n" << mismatch->message;
      } else if (plan.case_.seq_lens[0] <= 300) {
        const ErrorRatios ratios =
            compute_error_ratios(plan, contract, inputs, reference, rank_outputs);
        max_ratios.row = std::max(max_ratios.row, ratios.row);
        max_ratios.average = std::max(max_ratios.average, ratios.average);
      }
      ++run_count;
    }
  }
  std::print("{} runs; largest error ratio: {:.2f} per row, {:.2f} averaged\n", run_count,
             max_ratios.row, max_ratios.average);
}

void expect_no_false_positive_on_gpu(FusedKernel kernel) {
  SHARDCHECK_NEEDS({.gpus = 1, .compute_capability = 8.0});
  expect_no_false_positive(kernel, c10::kCUDA, {.precision = fp32_sums}, 60, 4500);
}

TEST(FusedKernels, FlashPassesOnTheCpu) {
  expect_no_false_positive(FusedKernel::flash, c10::kCPU, {}, 5, 70);
}

TEST(FusedGpuKernels, FlashPasses) {
  expect_no_false_positive_on_gpu(FusedKernel::flash);
}

TEST(FusedGpuKernels, MemoryEfficientPasses) {
  expect_no_false_positive_on_gpu(FusedKernel::efficient);
}

TEST(FusedGpuKernels, CudnnPasses) {
  expect_no_false_positive_on_gpu(FusedKernel::cudnn);
}

}  // namespace
}  // namespace shardcheck
