#pragma once

#include <shardcheck/internal/compare_outputs.h>
#include <shardcheck/internal/compare_recordings.h>
#include <shardcheck/serialization.h>

#include <ATen/TensorOperators.h>
#include <gmock/gmock.h>

#include <cmath>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace shardcheck {

using testing::ElementsAre;
using testing::HasSubstr;

/// Returns the reference outputs rounded once, which is the most accurate possible implementation.
inline Output compute_rounded_reference(const ShardingPlan& plan, const GlobalInputs& inputs) {
  const AttentionResult reference = compute_reference(plan, inputs);
  const at::ScalarType dtype = plan.case_.dtype;
  const auto round_to_dtype = [&](const at::Tensor& x) { return x.defined() ? x.to(dtype) : x; };
  return {round_to_dtype(reference.out),
          reference.lse.to(dtype == at::kDouble ? dtype : at::kFloat), round_to_dtype(reference.dq),
          round_to_dtype(reference.dk), round_to_dtype(reference.dv)};
}

/// One input of one case, with correct outputs on every rank for a test to corrupt.
struct ComparisonFixture {
  explicit ComparisonFixture(const std::string& case_args, const std::string& input_name = "normal",
                             const Contract& contract = {})
      : contract(contract),
        plan(make_plan(parse_case(case_args), contract)),
        inputs(make_inputs(plan, contract, input_name)),
        reference(compute_reference(plan, inputs)),
        rank_outputs(split_output(plan, compute_rounded_reference(plan, inputs))) {
    for (Output& output : rank_outputs) {
      for (at::Tensor* x : {&output.out, &output.lse, &output.dq, &output.dk, &output.dv}) {
        *x = x->defined() ? x->clone(at::MemoryFormat::Contiguous) : *x;
      }
    }
  }

  std::optional<OutputMismatch> find_mismatch() const {
    return compare_outputs(plan, contract, inputs, reference, rank_outputs);
  }
  /// Returns the mismatch's message, or an empty string if the outputs pass.
  std::string get_message() const { return find_mismatch().value_or(OutputMismatch()).message; }

  Contract contract;
  ShardingPlan plan;
  GlobalInputs inputs;
  AttentionResult reference;
  std::vector<Output> rank_outputs;
};

}  // namespace shardcheck
