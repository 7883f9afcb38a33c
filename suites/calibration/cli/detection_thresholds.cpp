#include "subcommands.h"

#include <shardcheck/internal/compare_outputs.h>
#include <shardcheck/internal/compare_recordings.h>
#include <shardcheck/serialization.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <print>

namespace shardcheck::calibration {
namespace {

/// Computes the reference results with a relative `error` injected into one quantity.
using InjectedError =
    std::function<AttentionResult(const ShardingPlan&, const GlobalInputs&, double error)>;

AttentionResult inject_scale_error(const ShardingPlan& plan, const GlobalInputs& inputs,
                                   double error) {
  Case c = plan.case_;
  c.scale = plan.problem.get_scale() * (1 + error);
  return compute_reference(make_plan(c), inputs);
}

InjectedError make_output_error(at::Tensor AttentionResult::* tensor) {
  return [tensor](const ShardingPlan& plan, const GlobalInputs& inputs, double error) {
    AttentionResult result = compute_reference(plan, inputs);
    (result.*tensor).mul_(1 + error);
    return result;
  };
}

/// Returns whether any input detects `error`. The LSE is omitted, since it would reveal a smaller
/// scale error.
bool is_detected(const ShardingPlan& plan, const Contract& contract,
                 const InjectedError& inject_error, double error) {
  return std::ranges::any_of(list_input_names(plan, contract), [&](const std::string& name) {
    const GlobalInputs inputs = make_inputs(plan, contract, name);
    const AttentionResult x = inject_error(plan, inputs, error);
    const at::ScalarType dtype = plan.case_.dtype;
    const Output rounded(x.out.to(dtype), {}, x.dq.to(dtype), x.dk.to(dtype), x.dv.to(dtype));
    return compare_outputs(plan, contract, inputs, compute_reference(plan, inputs),
                           split_output(plan, rounded))
        .has_value();
  });
}

/// Finds the smallest detected error by bisection, to within 10%.
double find_detection_threshold(const ShardingPlan& plan, const Contract& contract,
                                const InjectedError& inject_error) {
  double undetected = 1e-8;
  double detected = 1;
  while (detected > 1.1 * undetected) {
    const double middle = std::sqrt(undetected * detected);
    (is_detected(plan, contract, inject_error, middle) ? detected : undetected) = middle;
  }
  return detected;
}

}  // namespace

int run_detection_thresholds() {
  std::println("| Dtype | Profile | Softmax scale | `out` | dK |\n|---|---|---|---|---|");
  Case c = {.seq_lens = {256}, .mesh = 4, .heads = 2, .head_dim = 64, .backward = true};
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf, at::kFloat}) {
    c.dtype = dtype;
    const ShardingPlan plan = make_plan(c);
    for (const auto& [name, precision] :
         {std::pair{"universal", Precision()}, std::pair{"`fp32_sums`", fp32_sums}}) {
      const auto find_percent_threshold = [&](const InjectedError& inject_error) {
        return 100 * find_detection_threshold(plan, {.precision = precision}, inject_error);
      };
      std::println("| {} | {} | {:.2g}% | {:.2g}% | {:.2g}% |", to_string(dtype), name,
                   find_percent_threshold(inject_scale_error),
                   find_percent_threshold(make_output_error(&AttentionResult::out)),
                   find_percent_threshold(make_output_error(&AttentionResult::dk)));
    }
  }
  return 0;
}

}  // namespace shardcheck::calibration
