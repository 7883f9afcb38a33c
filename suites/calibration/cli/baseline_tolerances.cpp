#include "baseline_tolerances.h"

#include <shardcheck/internal/error_bound.h>

#include <ATen/ATen.h>

#include <array>

namespace shardcheck::calibration {
namespace {

constexpr size_t lse_index = 1;
constexpr size_t dq_index = 2;
constexpr size_t dk_index = 3;

std::vector<at::Tensor> to_tensor_list(const Output& output) {
  return {output.out, output.lse, output.dq, output.dk, output.dv};
}

at::Tensor compute_abs_error(const at::Tensor& a, const at::Tensor& b) {
  // Equal infinities, as in the LSE of a fully masked row, have zero difference.
  return (a - b).abs().masked_fill(a == b, 0);
}

/// Counts the elements outside the tolerance, including NaNs.
double count_mismatches(const at::Tensor& a, const at::Tensor& b, double atol, double rtol) {
  const at::Tensor is_close = compute_abs_error(a, b) <= atol + rtol * b.abs().nan_to_num(0, 0, 0);
  return is_close.logical_not().sum().item<double>();
}

/// Returns whether the maximum error of tensor `index` is at most `factor` times eager attention's.
bool is_near_eager(const BaselineOperands& results, size_t index, double factor) {
  const at::Tensor& expected = results.reference[index];
  const auto compute_max_error = [&](const at::Tensor& x) {
    return compute_abs_error(x, expected).max().item<double>();
  };
  // flash-attention also allows for the rounding of the result itself.
  const at::Tensor rounded = expected.to(index == lse_index ? at::kFloat : at::kBFloat16);
  return compute_max_error(results.actual[index]) <=
         factor * compute_max_error(results.eager[index]) + 2 * compute_max_error(rounded);
}

bool passes_transformer_engine(const BaselineOperands& results, size_t index) {
  const double tolerance = results.is_gqa ? 0.035 : 0.025;
  return count_mismatches(results.actual[index], results.unsharded[index], tolerance, tolerance) ==
         0;
}

bool passes_flash_attention(const BaselineOperands& results, size_t index) {
  return is_near_eager(results, index, index >= dq_index ? 3 : 2);
}

bool passes_magi_attention(const BaselineOperands& results, size_t index) {
  constexpr std::array rtol = {0.05, 0.001, 0.3, 0.15, 0.05};
  const auto count_errors = [&](const FlatOutputs& x) {
    return count_mismatches(x[index], results.reference[index], 1e-8, rtol.at(index));
  };
  return is_near_eager(results, index, 2) &&
         count_errors(results.actual) <= 2 * count_errors(results.eager);
}

}  // namespace

FlatOutputs flatten_outputs(const ShardingPlan& plan, const Output& output) {
  FlatOutputs flat = to_tensor_list(output);
  for (size_t index = 0; index < flat.size(); ++index) {
    if (!flat[index].defined()) {
      continue;
    }
    const at::Tensor bshd = index == lse_index ? view_lse_as_bshd(flat[index])
                                               : as_bshd(flat[index], plan.case_.layout);
    std::vector<at::Tensor> sequences;
    for (const auto [batch, start, length] :
         (index >= dk_index ? plan.problem.get_kv_layout() : plan.problem.get_q_layout()).spans) {
      sequences.push_back(bshd[batch].narrow(0, start, length).flatten());
    }
    flat[index] = at::cat(sequences).to(at::kDouble);
  }
  return flat;
}

std::optional<FlatOutputs> flatten_outputs(const ShardingPlan& plan,
                                           std::span<const Output> rank_outputs) {
  std::vector<at::Tensor> gathered = to_tensor_list(rank_outputs[0]);
  for (size_t index = 0; index < gathered.size(); ++index) {
    if (!gathered[index].defined()) {
      continue;
    }
    const SequencePartition& partition = index >= dk_index ? plan.kv : plan.q;
    const int64_t axis =
        index == lse_index ? gathered[index].dim() - 1 : get_sequence_axis(plan.case_.layout);
    std::vector<at::Tensor> shards;
    for (size_t rank = 0; rank < rank_outputs.size(); ++rank) {
      shards.push_back(to_tensor_list(rank_outputs[rank])[index]);
      if (shards.back().size(axis) != std::ssize(partition.ranks[rank])) {
        return std::nullopt;
      }
    }
    const AttentionShape& shape = plan.problem.get_shape();
    gathered[index] = gather_rows(shards, axis, partition.ranks,
                                  index >= dk_index ? shape.kv_rows : shape.q_rows);
  }
  return flatten_outputs(plan,
                         Output(gathered[0], gathered[1], gathered[2], gathered[3], gathered[4]));
}

std::vector<BaselineTolerance> list_baseline_tolerances() {
  return {{"TransformerEngine", passes_transformer_engine},
          {"flash-attention", passes_flash_attention},
          {"MagiAttention", passes_magi_attention}};
}

}  // namespace shardcheck::calibration
