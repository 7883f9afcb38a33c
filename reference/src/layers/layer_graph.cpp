#include "layers/layer_graph.h"

#include "common/check_argument.h"
#include "layers/autograd.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>

#include <algorithm>
#include <cmath>
#include <ranges>

namespace shardcheck::layers {

using detail::check_argument;

namespace {

at::Tensor apply_activation(const at::Tensor& x, Activation activation) {
  switch (activation) {
    case Activation::gelu:
      return at::gelu(x);
    case Activation::gelu_tanh:
      return at::gelu(x, "tanh");
    case Activation::relu:
      return x.relu();
    case Activation::silu:
      break;
  }
  return at::silu(x);
}

}  // namespace

at::Tensor to_float64(const at::Tensor& x, const std::string& argument) {
  check_argument(x.defined(), "{} must be a tensor, got an undefined tensor", argument);
  check_argument(x.is_floating_point(), "{} must have a floating-point dtype, got {}", argument,
                 c10::toString(x.scalar_type()));
  // Autograd cannot save an inference tensor, so it is copied.
  return x.detach().to(at::kCPU, at::kDouble, /*non_blocking=*/false, /*copy=*/x.is_inference());
}

LayerGraph::LayerGraph(const NamedTensors& weights, const LayerOptions& options, bool requires_grad)
    : weights_(weights), options_(options), requires_grad_(requires_grad) {
  constexpr int64_t max_size = 1 << 20;
  for (const auto& [name, size] :
       {std::pair{"heads", options.heads}, {"head_dim", options.head_dim}}) {
    check_argument(size >= 1 && size <= max_size, "{} must be in [1, {}], got {}", name, max_size,
                   size);
  }
  check_argument(options.kv_heads >= 0 && options.heads % get_kv_head_count(options) == 0,
                 "kv_heads must divide heads = {}, got {}", options.heads, options.kv_heads);
  check_argument(options.eps >= 0 && std::isfinite(options.eps),
                 "eps must be finite and >= 0, got {}", options.eps);
}

at::Tensor LayerGraph::add_input(const at::Tensor& x, const std::string& name) {
  return input_leaves_[name] = to_float64(x, name).set_requires_grad(requires_grad_);
}

bool LayerGraph::has_weight(const std::string& name) const {
  const auto entry = weights_.find(name);
  return entry != weights_.end() && entry->second.defined();
}

at::Tensor LayerGraph::get_weight(const std::string& name, const std::vector<int64_t>& shape) {
  check_argument(has_weight(name), "weights must contain {} with shape {}, got no such entry", name,
                 shape);
  const at::Tensor& weight = weights_.at(name);
  const auto is_match = [](int64_t size, int64_t expected) {
    return expected == -1 || size == expected;
  };
  check_argument(std::ranges::equal(weight.sizes(), shape, is_match),
                 "{} must have shape {}, got {}", name, shape, weight.sizes());
  at::Tensor& leaf = weight_leaves_[name];
  if (!leaf.defined()) {
    leaf = to_float64(weight, name).set_requires_grad(requires_grad_);
  }
  return leaf;
}

at::Tensor LayerGraph::get_bias(const std::string& name, int64_t size) {
  return has_weight(name + ".bias") ? get_weight(name + ".bias", {size}) : at::Tensor();
}

at::Tensor LayerGraph::apply_linear(const at::Tensor& x, const std::string& name,
                                    int64_t out_features) {
  const at::Tensor weight = get_weight(name + ".weight", {out_features, x.size(1)});
  return at::linear(x, weight, get_bias(name, weight.size(0)));
}

at::Tensor LayerGraph::apply_norm(const at::Tensor& x, const std::string& name, Norm norm) {
  const int64_t size = x.size(-1);
  const at::Tensor weight = get_weight(name + ".weight", {size});
  const at::Tensor bias = get_bias(name, size);
  if (norm == Norm::layer) {
    return at::layer_norm(x, {size}, weight, bias, options_.eps);
  }
  const at::Tensor y = at::rms_norm(x, {size}, weight, options_.eps);
  return bias.defined() ? y.add(bias) : y;
}

at::Tensor LayerGraph::apply_mlp(const at::Tensor& x, int64_t out_features) {
  return apply_linear(apply_activation(apply_linear(x, "fc1"), options_.activation), "fc2",
                      out_features);
}

QkvTensors LayerGraph::project_qkv(const at::Tensor& x, const at::Tensor& memory,
                                   const std::string& prefix) {
  const int64_t q_size = options_.heads * options_.head_dim;
  const int64_t kv_size = get_kv_head_count(options_) * options_.head_dim;
  const int64_t fused_size = q_size + 2 * kv_size;
  const auto apply_fused_rows = [&](const at::Tensor& input, int64_t start, int64_t size) {
    const at::Tensor weight = get_weight(prefix + "qkv.weight", {fused_size, input.size(1)});
    const at::Tensor bias = get_bias(prefix + "qkv", fused_size);
    return at::linear(input, weight.narrow(0, start, size),
                      bias.defined() ? bias.narrow(0, start, size) : bias);
  };
  std::vector<at::Tensor> qkv;
  if (has_weight(prefix + "q.weight")) {
    qkv = {apply_linear(x, prefix + "q", q_size), apply_linear(memory, prefix + "k", kv_size),
           apply_linear(memory, prefix + "v", kv_size)};
  } else if (memory.is_same(x)) {
    qkv =
        apply_linear(x, prefix + "qkv", fused_size).split_with_sizes({q_size, kv_size, kv_size}, 1);
  } else {
    qkv = {apply_fused_rows(x, 0, q_size), apply_fused_rows(memory, q_size, kv_size),
           apply_fused_rows(memory, q_size + kv_size, kv_size)};
  }
  const auto split_heads = [&](const at::Tensor& y) {
    return y.unflatten(1, {y.size(1) / options_.head_dim, options_.head_dim});
  };
  const auto apply_qk_norm = [&](const at::Tensor& y, const std::string& name) {
    return has_weight(name + ".weight") ? apply_norm(y, name, Norm::rms) : y;
  };
  return {apply_qk_norm(split_heads(qkv[0]), prefix + "q_norm"),
          apply_qk_norm(split_heads(qkv[1]), prefix + "k_norm"), split_heads(qkv[2])};
}

NamedTensors LayerGraph::compute_gradients(const std::vector<at::Tensor>& outputs,
                                           std::vector<at::Tensor> douts) const {
  for (const auto& [name, weight] : weights_) {
    check_argument(!weight.defined() || weight_leaves_.contains(name),
                   "weights must contain only what the layer reads, {}, got {}",
                   weight_leaves_ | std::views::keys, name);
  }
  if (!requires_grad_) {
    return {};
  }
  for (auto [output, dout] : std::views::zip(outputs, douts)) {
    check_argument(dout.sizes() == output.sizes(), "dout must have the output's shape {}, got {}",
                   output.sizes(), dout.sizes());
    dout = to_float64(dout, "dout");
  }
  run_backward(outputs, douts);
  NamedTensors grads = input_leaves_;
  grads.insert(weight_leaves_.begin(), weight_leaves_.end());
  for (at::Tensor& leaf : grads | std::views::values) {
    leaf = leaf.grad().defined() ? leaf.grad().contiguous() : leaf.new_zeros(leaf.sizes());
  }
  return grads;
}

}  // namespace shardcheck::layers
