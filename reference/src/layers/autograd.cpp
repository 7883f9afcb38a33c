#include "layers/autograd.h"

#include <shardcheck/reference/attention.h>

#include <ATen/ExpandUtils.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <map>
#include <ranges>
#include <tuple>

namespace shardcheck::layers {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct SavedProblem : torch::CustomClassHolder {
  explicit SavedProblem(Problem problem) : problem(std::move(problem)) {}

  Problem problem;
};

struct AttentionFunction : torch::autograd::Function<AttentionFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& q, const at::Tensor& k,
                            const at::Tensor& v, const Problem& problem) {
    context->save_for_backward({q, k, v});
    context->saved_data["problem"] =
        c10::IValue::make_capsule(c10::make_intrusive<SavedProblem>(problem));
    return attention(problem, q, k, v).out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& douts) {
    const variable_list qkv = context->get_saved_variables();
    const auto capsule = context->saved_data["problem"].toCapsule();
    const AttentionResult result = attention(static_cast<const SavedProblem&>(*capsule).problem,
                                             qkv[0], qkv[1], qkv[2], douts[0]);
    return {result.dq, result.dk, result.dv, /*problem=*/{}};
  }
};

}  // namespace

at::Tensor apply_attention(const Problem& problem, const at::Tensor& q, const at::Tensor& k,
                           const at::Tensor& v) {
  return AttentionFunction::apply(q, k, v, problem);
}

void run_backward(const std::vector<at::Tensor>& outputs, const std::vector<at::Tensor>& douts) {
  using torch::autograd::Edge;
  using torch::autograd::Node;
  // Inside the caller's backward pass the engine is already started, and nodes that are not in its
  // current task may skip their gradients.
  if (torch::autograd::get_current_graph_task_id() != -1) {
    torch::autograd::backward(outputs, douts);
    return;
  }
  const at::NoGradGuard no_grad;
  // The gradients that each node has received, in a deterministic reverse topological order.
  std::map<std::tuple<uint64_t, uint64_t, Node*>, variable_list, std::greater<>> pending;
  const auto accumulate_gradient = [&](const Edge& edge, const at::Tensor& grad) {
    if (!edge.is_valid() || !grad.defined()) {
      return;
    }
    Node& node = *edge.function;
    variable_list& sums = pending[{node.topological_nr(), node.sequence_nr(), &node}];
    sums.resize(node.num_inputs());
    // Sums over the axes that the forward pass broadcast.
    const at::Tensor term =
        at::sum_to(grad, node.input_metadata(edge.input_nr).shape_as_dim_vector());
    at::Tensor& sum = sums[edge.input_nr];
    sum = sum.defined() ? sum.add(term) : term;
  };
  for (const auto& [output, dout] : std::views::zip(outputs, douts)) {
    accumulate_gradient(torch::autograd::impl::gradient_edge(output), dout);
  }
  while (!pending.empty()) {
    const auto entry = pending.extract(pending.begin());
    Node& node = *std::get<Node*>(entry.key());
    const variable_list grads = node(std::move(entry.mapped()));
    node.release_variables();
    for (const auto& [edge, grad] : std::views::zip(node.next_edges(), grads)) {
      accumulate_gradient(edge, grad);
    }
  }
}

}  // namespace shardcheck::layers
