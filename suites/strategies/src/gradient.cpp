#include <shardcheck/strategies/gradient.h>

#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <utility>

namespace shardcheck::strategies {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct BackwardState : torch::CustomClassHolder {
  BackwardState(at::Tensor result, BackwardFunction backward)
      : result(std::move(result)), backward(std::move(backward)) {}

  at::Tensor result;
  BackwardFunction backward;
};

struct CustomBackward : torch::autograd::Function<CustomBackward> {
  static at::Tensor forward(AutogradContext* context, at::TensorList /*inputs*/,
                            const c10::intrusive_ptr<BackwardState>& state) {
    context->saved_data["state"] = c10::IValue::make_capsule(state);
    // Returns a new tensor: `backward` may capture the result, which would be a reference cycle.
    return std::exchange(state->result, {}).variable_data();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto capsule = context->saved_data["state"].toCapsule();
    variable_list input_grads = static_cast<const BackwardState&>(*capsule).backward(grads[0]);
    input_grads.emplace_back();  // No gradient for `state`.
    return input_grads;
  }
};

}  // namespace

at::Tensor attach_backward(const at::Tensor& result, at::TensorList inputs,
                           BackwardFunction backward) {
  const auto requires_grad = [](const at::Tensor& input) { return input.requires_grad(); };
  if (!at::GradMode::is_enabled() || std::ranges::none_of(inputs, requires_grad)) {
    return result;
  }
  return CustomBackward::apply(inputs,
                               c10::make_intrusive<BackwardState>(result, std::move(backward)));
}

}  // namespace shardcheck::strategies
