// Compares the reference layers with the same layers in fp64 LibTorch.

#include <shardcheck/internal/layer_specs.h>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <print>

namespace shardcheck::benchmarks {
namespace {

struct InputShape {
  int64_t batch, seq_len, heads, head_dim;

  int64_t get_hidden_size() const { return heads * head_dim; }
};

/// The layers in idiomatic LibTorch, with its fused attention and norms. Single-stream layers
/// are causal. All use RoPE with precomputed tables.
class BaselineLayers {
 public:
  BaselineLayers(const InputShape& shape, const NamedTensors& weights)
      : shape_(shape), weights_(weights) {
    const at::Tensor angles =
        rope_angles({}, at::arange(shape.seq_len).unsqueeze(1), shape.head_dim).unsqueeze(1);
    cos_ = at::cat({angles.cos(), angles.cos()}, -1);
    sin_ = at::cat({-angles.sin(), angles.sin()}, -1);
  }

  at::Tensor run_attention(const at::Tensor& x) const {
    return apply_linear(compute_attention(project_qkv(x, ""), /*causal=*/true), "out");
  }

  at::Tensor run_transformer(const at::Tensor& input) const {
    const at::Tensor x = input + run_attention(apply_layer_norm(input, "norm1"));
    return x + apply_linear(at::gelu(apply_linear(apply_layer_norm(x, "norm2"), "fc1")), "fc2");
  }

  std::vector<at::Tensor> run_joint(const at::Tensor& text, const at::Tensor& image) const {
    std::vector<at::Tensor> qkv = project_qkv(text, "text.");
    const std::vector<at::Tensor> image_qkv = project_qkv(image, "image.");
    for (size_t n = 0; n < qkv.size(); ++n) {
      qkv[n] = at::cat({qkv[n], image_qkv[n]}, 1);
    }
    const auto out =
        compute_attention(qkv, /*causal=*/false).split_with_sizes({text.size(1), image.size(1)}, 1);
    return {apply_linear(out[0], "text.out"), apply_linear(out[1], "image.out")};
  }

 private:
  at::Tensor apply_linear(const at::Tensor& x, const std::string& name) const {
    return at::linear(x, weights_.at(name + ".weight"), weights_.at(name + ".bias"));
  }

  at::Tensor apply_layer_norm(const at::Tensor& x, const std::string& name) const {
    return at::layer_norm(x, {x.size(-1)}, weights_.at(name + ".weight"),
                          weights_.at(name + ".bias"));
  }

  std::vector<at::Tensor> project_qkv(const at::Tensor& x, const std::string& prefix) const {
    auto qkv =
        apply_linear(x, prefix + "qkv").unflatten(-1, {3, shape_.heads, shape_.head_dim}).unbind(2);
    if (!prefix.empty()) {
      qkv[0] = at::rms_norm(qkv[0], {shape_.head_dim}, weights_.at(prefix + "q_norm.weight"), 1e-5);
      qkv[1] = at::rms_norm(qkv[1], {shape_.head_dim}, weights_.at(prefix + "k_norm.weight"), 1e-5);
    }
    return qkv;
  }

  at::Tensor compute_attention(const std::vector<at::Tensor>& qkv, bool causal) const {
    const auto apply_rotation = [&](const at::Tensor& x) {
      return (x * cos_ + x.roll(shape_.head_dim / 2, -1) * sin_).transpose(1, 2);
    };
    return at::scaled_dot_product_attention(apply_rotation(qkv[0]), apply_rotation(qkv[1]),
                                            qkv[2].transpose(1, 2), {}, 0, causal)
        .transpose(1, 2)
        .flatten(2);
  }

  InputShape shape_;
  NamedTensors weights_;
  at::Tensor cos_, sin_;
};

NamedTensors make_weights(std::string_view layer, const InputShape& shape,
                          const LayerOptions& options) {
  const bool is_joint = layer == "joint";
  const LayerShape layer_shape = {
      layer == "transformer" ? LayerKind::transformer : LayerKind::attention,
      shape.get_hidden_size(), 4 * shape.get_hidden_size(), /*qk_norm=*/is_joint};
  NamedTensors weights;
  for (const char* prefix : is_joint ? std::vector{"text.", "image."} : std::vector{""}) {
    for (const InputSpec& spec : make_weight_specs(layer_shape, options, prefix)) {
      weights[spec.name] = at::randn(spec.shape, at::kDouble) * spec.scale + spec.mean;
    }
  }
  return weights;
}

/// Returns each function's minimum time in ms. They alternate in 300 ms bursts, so that the other
/// function's worker threads have stopped spinning.
std::array<double, 2> time_interleaved(const std::array<std::function<void()>, 2>& functions) {
  using Clock = std::chrono::steady_clock;
  std::array<double, 2> min_ms = {INFINITY, INFINITY};
  for (int burst = 0; burst < 4; ++burst) {
    const auto end = Clock::now() + std::chrono::milliseconds(300);
    for (int call_count = 0; call_count < 2 || Clock::now() < end; ++call_count) {
      const auto start = Clock::now();
      functions[burst % 2]();
      const std::chrono::duration<double, std::milli> time = Clock::now() - start;
      min_ms[burst % 2] = std::min(min_ms[burst % 2], time.count());
    }
  }
  return min_ms;
}

/// Returns the reference's speedup over LibTorch, or 0 if their results differ.
double measure_speedup(std::string_view layer, const InputShape& shape, bool backward) {
  const bool is_joint = layer == "joint";
  const LayerOptions options = {.heads = shape.heads,
                                .head_dim = shape.head_dim,
                                .attention = {.mask = {.causal = !is_joint}, .rope = Rope()}};
  const NamedTensors weights = make_weights(layer, shape, options);
  std::vector<at::Tensor> x;
  std::vector<at::Tensor> dout;
  const int64_t text_len = shape.seq_len / 4;
  for (const int64_t stream_len :
       is_joint ? std::vector{text_len, shape.seq_len - text_len} : std::vector{shape.seq_len}) {
    x.push_back(at::randn({shape.batch, stream_len, shape.get_hidden_size()}, at::kDouble));
    dout.push_back(backward ? at::randn_like(x.back()) : at::Tensor());
  }
  std::vector<at::Tensor> leaves = x;
  leaves.append_range(weights | std::views::values);
  for (const at::Tensor& leaf : leaves) {
    leaf.requires_grad_(backward);
  }

  // Each implementation's first output and the gradient of its first input, for comparison.
  std::array<std::vector<at::Tensor>, 2> results;
  const auto run_reference = [&] {
    const LayerInput first = {.x = x[0], .dout = dout[0]};
    if (is_joint) {
      JointResult y = joint_attention(first, {.x = x[1], .dout = dout[1]}, weights, options);
      results[0] = {y.text, y.grads["text"]};
    } else {
      LayerResult y = layer == "attention" ? multi_head_attention(first, weights, options)
                                           : transformer_layer(first, weights, options);
      results[0] = {y.out, y.grads["x"]};
    }
  };
  const BaselineLayers baseline(shape, weights);
  const auto run_baseline = [&] {
    const std::vector<at::Tensor> y =
        is_joint ? baseline.run_joint(x[0], x[1])
                 : std::vector{layer == "attention" ? baseline.run_attention(x[0])
                                                    : baseline.run_transformer(x[0])};
    results[1] = {y[0], backward ? torch::autograd::grad(y, leaves, dout)[0] : at::Tensor()};
  };
  const auto [reference_ms, baseline_ms] = time_interleaved({run_reference, run_baseline});
  const bool results_match = results[0][backward].allclose(results[1][backward], 1e-10, 1e-10);
  std::println("| {} | {} x {} | {} x {} | {} | {:.3g} | {:.3g} | {:.2f}x{} |", layer, shape.batch,
               shape.seq_len, shape.heads, shape.head_dim, backward ? "both" : "forward",
               reference_ms, baseline_ms, baseline_ms / reference_ms,
               results_match ? "" : ", and the results differ");
  std::fflush(stdout);
  return results_match ? baseline_ms / reference_ms : 0;
}

}  // namespace
}  // namespace shardcheck::benchmarks

int main() {
  using namespace shardcheck::benchmarks;
  std::println(
      "{} threads\n\n| Layer | Tokens | Heads | Passes | Reference, ms | LibTorch, ms | Ratio |\n"
      "|---|---|---|---|---|---|---|",
      at::get_num_threads());
  double min_speedup = INFINITY;
  for (const char* layer : {"attention", "transformer", "joint"}) {
    for (const InputShape& shape :
         {InputShape{2, 17, 4, 16}, InputShape{2, 128, 16, 48}, InputShape{1, 1500, 5, 64}}) {
      for (const bool backward : {false, true}) {
        min_speedup = std::min(min_speedup, measure_speedup(layer, shape, backward));
      }
    }
  }
  std::println("\nThe minimum speedup is {:.2f}x.", min_speedup);
  return min_speedup > 0 ? 0 : 1;
}
