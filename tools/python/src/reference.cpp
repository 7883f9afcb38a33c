// The single-device reference. Options are passed as the JSON of a case.

#include <shardcheck/internal/inputs.h>
#include <shardcheck/internal/plan.h>
#include <shardcheck/reference/attention.h>
#include <shardcheck/reference/named_tensors.h>

#include "bindings.h"

#include <format>
#include <stdexcept>

namespace shardcheck::python {
namespace {

/// Returns `problem` with its option tensors replaced by the entries of `tensors`.
Problem replace_tensors(const Problem& problem, const NamedTensors& tensors) {
  static const std::map<std::string_view, at::Tensor AttentionOptions::*> members = {
      {"key_mask", &AttentionOptions::key_mask},
      {"attn_mask", &AttentionOptions::attn_mask},
      {"bias", &AttentionOptions::bias},
      {"alibi", &AttentionOptions::alibi_slopes},
      {"sinks", &AttentionOptions::sinks},
      {"positions", &AttentionOptions::q_positions},
      {"kv_positions", &AttentionOptions::kv_positions}};
  AttentionOptions options = problem.get_options();
  for (const auto& [name, tensor] : tensors) {
    if (!members.contains(name)) {
      throw std::invalid_argument(std::format("{} must not be a tensor", name));
    }
    options.*members.at(name) = tensor;
  }
  return {problem.get_shape(), std::move(options)};
}

std::vector<at::Tensor> compute_attention(const std::string& json, const NamedTensors& tensors,
                                          const at::Tensor& q, const at::Tensor& k,
                                          const at::Tensor& v, const OptionalTensor& dout) {
  const ShardingPlan plan = make_plan(parse_case(json));
  const AttentionResult result =
      attention(tensors.empty() ? plan.problem : replace_tensors(plan.problem, tensors), q, k, v,
                dout.value_or(at::Tensor()));
  return {result.out, result.lse, result.dq, result.dk, result.dv, result.dbias, result.dsinks};
}

std::map<std::string, int64_t> get_attention_sizes(const std::string& json, const at::Tensor& q,
                                                   const at::Tensor& k, const at::Tensor& v) {
  const AttentionShape shape = attention_shape(parse_case(json).layout, q, k, v);
  return {{"batch", shape.batch},          {"q_rows", shape.q_rows},
          {"kv_rows", shape.kv_rows},      {"heads", shape.heads},
          {"kv_heads", shape.kv_heads},    {"head_dim", shape.head_dim},
          {"v_head_dim", shape.v_head_dim}};
}

std::vector<at::Tensor> make_normal_inputs(const std::string& json) {
  const GlobalInputs inputs = make_inputs(make_plan(parse_case(json)), {}, "normal");
  return {inputs.q, inputs.k, inputs.v, inputs.dout};
}

at::Tensor apply_case_rope(const std::string& json, const at::Tensor& x,
                           const at::Tensor& positions) {
  const Case c = parse_case(json);
  return apply_rope(x, c.layout, c.rope.value_or(Rope()), positions);
}

/// Calls `pack` or `unpack`. Takes no case: parsing one is slower than packing a small batch.
template <auto convert>
at::Tensor convert_layout(const at::Tensor& x, const std::vector<int64_t>& seq_lens,
                          const std::string& layout, const std::string& side) {
  return convert(x, parse_enum<Layout>(layout, "layout"),
                 {.lens = seq_lens, .padding = parse_enum<PaddingSide>(side, "side")});
}

}  // namespace

void bind_reference(py::module_& module) {
  module.def("attention", &compute_attention, WithoutGil());
  module.def("get_attention_sizes", &get_attention_sizes);
  module.def("make_inputs", &make_normal_inputs, WithoutGil());
  module.def("apply_rope", &apply_case_rope, WithoutGil());
  module.def("qwen_image_positions", &qwen_image_positions);
  module.def("pack", &convert_layout<pack>, WithoutGil());
  module.def("unpack", &convert_layout<unpack>, WithoutGil());
}

}  // namespace shardcheck::python
