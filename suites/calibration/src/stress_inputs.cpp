#include <shardcheck/calibration/soak.h>

#include <ATen/ATen.h>

#include <map>
#include <ranges>

namespace shardcheck::calibration {
namespace {

/// Mutable [batch, seq_len, heads, head_dim] views of N(0, 1) inputs. Without `Case::backward`,
/// dout is a scratch tensor.
struct InputViews {
  at::Tensor q, k, v, dout;
};

/// Repeats three distinct tokens, as in the first layer of a model with a tiny vocabulary.
void repeat_tokens(const InputViews& inputs) {
  for (const at::Tensor& x : {inputs.q, inputs.k, inputs.v, inputs.dout}) {
    x.copy_(x.index_select(1, at::arange(x.size(1)).remainder(3)));
  }
}

/// Scales up a few channels and the first key.
void add_outliers(const InputViews& inputs) {
  inputs.q.select(3, 0).mul_(4);
  inputs.k.select(3, 0).mul_(6);
  inputs.k.select(1, 0).mul_(3);
  inputs.v.select(3, -1).mul_(40);
  inputs.dout.select(3, -1).mul_(8);
}

/// Makes terms that cancel in token order but accumulate on a striped shard.
void alternate_signs(const InputViews& inputs) {
  inputs.q.mul_(0.05);
  for (const at::Tensor& x : {inputs.v, inputs.dout}) {
    x.mul_(0.02).add_(1 - 2 * at::arange(x.size(1)).view({1, -1, 1, 1}).remainder(2));
  }
}

void add_offset(const InputViews& inputs) {
  inputs.k.add_(3);
  inputs.v.add_(5);
}

/// Copies K to Q and V where their shapes match.
void tie_qkv(const InputViews& inputs) {
  for (const at::Tensor& x : {inputs.q, inputs.v}) {
    if (x.sizes() == inputs.k.sizes()) {
      x.copy_(inputs.k);
    }
  }
}

/// Scales the inputs so that products underflow in fp16.
void scale_down(const InputViews& inputs) {
  for (const at::Tensor& x : {inputs.q, inputs.v, inputs.dout}) {
    x.mul_(1e-3);
  }
}

const auto& get_stress_generators() {
  static const std::map<std::string, void (*)(const InputViews&)> generators = {
      {"repeated", repeat_tokens},
      {"outliers", add_outliers},
      {"alternating", alternate_signs},
      {"offset", add_offset},
      {"self", tie_qkv},
      {"peaked", [](const InputViews& inputs) { inputs.q.mul_(8); }},
      {"tiny", scale_down},
      // The gradient of out.sum().
      {"dout-ones", [](const InputViews& inputs) { inputs.dout.fill_(1); }}};
  return generators;
}

}  // namespace

std::vector<std::string> list_stress_input_names() {
  return get_stress_generators() | std::views::keys | std::ranges::to<std::vector>();
}

GlobalInputs make_soak_inputs(const ShardingPlan& plan, const std::string& name) {
  if (!get_stress_generators().contains(name)) {
    return make_inputs(plan, {}, name);
  }
  GlobalInputs inputs = make_inputs(plan, {}, "normal");
  inputs.name = name;
  inputs.kind = InputKind::custom;
  const auto to_bshd = [&](const at::Tensor& x) { return as_bshd(x, plan.case_.layout); };
  const at::Tensor dout = to_bshd(plan.case_.backward ? inputs.dout : inputs.q.clone());
  const at::Tensor is_padding = dout.eq(0).all(3, /*keepdim=*/true);
  get_stress_generators().at(name)({to_bshd(inputs.q), to_bshd(inputs.k), to_bshd(inputs.v), dout});
  dout.masked_fill_(is_padding, 0);
  return inputs;
}

}  // namespace shardcheck::calibration
