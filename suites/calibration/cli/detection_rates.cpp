#include "baseline_tolerances.h"
#include "subcommands.h"

#include <shardcheck/calibration/rounding_variants.h>
#include <shardcheck/faults.h>
#include <shardcheck/internal/check_target.h>
#include <shardcheck/internal/compare_outputs.h>
#include <shardcheck/internal/compare_recordings.h>
#include <shardcheck/internal/join.h>
#include <shardcheck/runner.h>
#include <shardcheck/serialization.h>
#include <shardcheck/strategies.h>

#include <ATen/Parallel.h>

#include <algorithm>
#include <functional>
#include <print>

namespace shardcheck::calibration {
namespace {

/// Runs an implementation on a plan's inputs. Returns nullopt if the run fails.
using AttentionRunner =
    std::function<std::optional<std::vector<Output>>(const ShardingPlan&, const GlobalInputs&)>;

AttentionRunner make_mesh_runner(const Implementation& implementation) {
  return [&](const ShardingPlan& plan,
             const GlobalInputs& inputs) -> std::optional<std::vector<Output>> {
    const auto pool = start_ranks(Backend::threads, make_rank_function(implementation.function));
    const CaseInputs request = {std::make_shared<const ShardingPlan>(plan), inputs};
    auto replies = run_requests(*pool, implementation.contract, {&request, 1}).calls;
    return replies.empty() ? std::nullopt : std::optional(std::move(replies[0].ranks));
  };
}

/// One case, with the inputs and reference results that every tolerance needs.
class EvaluationCase {
 public:
  EvaluationCase(const Case& c, const Contract& contract)
      : contract_(contract), plan_(make_plan(c, contract)), unsharded_plan_(plan_) {
    for (const std::string& name : list_input_names(plan_, contract)) {
      inputs_.push_back(make_inputs(plan_, contract, name));
      references_.push_back(compute_reference(plan_, inputs_.back()));
    }
    Case unsharded_case = plan_.case_;
    unsharded_case.owners.clear();
    unsharded_case.kv_owners.clear();
    unsharded_case.partition = Partition::balanced;
    for (MeshAxis& axis : unsharded_case.mesh.axes) {
      axis.size = 1;
    }
    unsharded_plan_ = make_plan(unsharded_case, contract);
    // Keep the sharded problem's shapes, so that the same inputs apply.
    unsharded_plan_.problem = plan_.problem;
    const AttentionShape& shape = plan_.problem.get_shape();
    unsharded_plan_.q.ranks = index_maps(Partition::balanced, shape.q_rows, 1);
    unsharded_plan_.kv.ranks = index_maps(Partition::balanced, shape.kv_rows, 1);
    const AttentionResult& reference = references_[0];
    reference_ = flatten_outputs(
        plan_, Output(reference.out, reference.lse, reference.dq, reference.dk, reference.dv));
    eager_ = flatten_outputs(plan_, compute_attention(find_variant("eager"), plan_, inputs_[0]));
  }

  const ShardingPlan& get_plan() const { return plan_; }

  /// Returns whether `run` fails under each baseline tolerance, then under the error bound on
  /// N(0, 1) inputs only, then under the error bound on all inputs.
  std::vector<bool> evaluate_tolerances(const AttentionRunner& run,
                                        const Precision& precision) const {
    const auto outputs = run(plan_, inputs_[0]);
    const auto unsharded_outputs = run(unsharded_plan_, inputs_[0]);
    const auto actual = outputs ? flatten_outputs(plan_, *outputs) : std::nullopt;
    const auto unsharded =
        unsharded_outputs ? flatten_outputs(unsharded_plan_, *unsharded_outputs) : std::nullopt;
    std::vector<bool> failures;
    for (const BaselineTolerance& baseline : list_baseline_tolerances()) {
      bool passes = actual && unsharded;
      for (size_t n = 0; passes && n < actual->size(); ++n) {
        const bool is_gqa = plan_.case_.kv_heads < plan_.case_.heads;
        passes = !(*actual)[n].defined() ||
                 baseline.passes({*actual, reference_, eager_, *unsharded, is_gqa}, n);
      }
      failures.push_back(!passes);
    }
    Contract contract = contract_;
    contract.precision = precision;
    bool is_wrong =
        !outputs || compare_outputs(plan_, contract, inputs_[0], references_[0], *outputs);
    failures.push_back(is_wrong);
    for (size_t n = 1; n < inputs_.size() && !is_wrong; ++n) {
      const auto adversarial_outputs = run(plan_, inputs_[n]);
      is_wrong = !adversarial_outputs ||
                 compare_outputs(plan_, contract, inputs_[n], references_[n], *adversarial_outputs);
    }
    failures.push_back(is_wrong);
    return failures;
  }

 private:
  Contract contract_;
  ShardingPlan plan_;
  ShardingPlan unsharded_plan_;
  std::vector<GlobalInputs> inputs_;
  std::vector<AttentionResult> references_;
  FlatOutputs reference_;
  FlatOutputs eager_;
};

/// Extends the sequences of `c` to about `length`, preserving their remainders modulo the mesh.
Case extend_case(Case c, int64_t length) {
  const int64_t multiple = 2 * c.mesh.size();
  std::vector<int64_t>& lens = c.kv_lens.empty() ? c.seq_lens : c.kv_lens;
  const int64_t extra = std::max<int64_t>(length - std::ranges::max(lens), 0) / multiple * multiple;
  if (c.layout == Layout::thd && c.streams.empty()) {
    *std::ranges::max_element(lens) += extra;
    return c;
  }
  std::ranges::for_each(lens, [&](int64_t& seq_len) { seq_len += extra; });
  if (std::optional<int64_t>& max_seqlen = c.kv_lens.empty() ? c.max_seqlen : c.kv_max_seqlen) {
    *max_seqlen += extra;
  }
  if (!c.streams.empty()) {
    c.streams.back().grid.reset();
    c.streams.back().length += extra;
  }
  return c;
}

/// Returns the first sweep case that triggers `fault` when extended to `length`. It tests in
/// fp64, so that rounding does not mask the fault.
std::optional<Case> find_triggering_case(const Fault& fault, int64_t length, uint64_t seed) {
  const auto pool = start_ranks(Backend::threads, fault.target->make_rank_function());
  const auto triggers_fault = [&](Case c) {
    c.dtype = at::kDouble;
    return fault.target->run_case(*pool, c, DiagnosisMode::none).verdict == Verdict::wrong;
  };
  int attempt_count = 0;
  for (Case c : generate_sweep(fault.implementation->contract, Sweep::quick, seed + length)) {
    c.then.clear();
    c.repeats = 1;
    c.first_rank = 0;
    Case extended = extend_case(c, length);
    const bool is_usable =
        c.mesh.size() > 2 && c.head_dim >= 8 && extended != c &&
        c.heads * std::ssize(c.seq_lens) <= std::clamp<int64_t>(6144 / length, 1, 12) &&
        std::ranges::max(c.kv_lens.empty() ? c.seq_lens : c.kv_lens) >= c.mesh.size();
    if (!is_usable || !triggers_fault(c)) {
      continue;
    }
    if (triggers_fault(extended)) {
      return extended;
    }
    if (++attempt_count == 3) {
      break;
    }
  }
  return std::nullopt;
}

struct DetectionCounts {
  int64_t run_count = 0;
  std::vector<int64_t> failure_counts = std::vector<int64_t>(list_baseline_tolerances().size() + 2);

  void add_result(const std::vector<bool>& failures) {
    ++run_count;
    std::ranges::transform(failure_counts, failures, failure_counts.begin(), std::plus());
  }
};

/// Counts failures of the strategy that `fault` derives from, and of `variant_count` variants.
void count_false_positives(const EvaluationCase& evaluation, const Fault& fault, int variant_count,
                           DetectionCounts& false_positives) {
  const Implementation strategy = builtin_strategy(fault.fixed_by);
  false_positives.add_result(evaluation.evaluate_tolerances(
      make_mesh_runner(strategy), fault.implementation->contract.precision));
  const std::vector<RoundingVariant> variants = list_variants();
  for (int n = 0; n < variant_count; ++n) {
    const RoundingVariant& variant = variants[false_positives.run_count % variants.size()];
    if (supports_plan(variant, evaluation.get_plan())) {
      const AttentionRunner run = [&](const ShardingPlan& plan, const GlobalInputs& inputs) {
        return split_output(plan, compute_attention(variant, plan, inputs));
      };
      false_positives.add_result(evaluation.evaluate_tolerances(run, {}));
    }
  }
}

}  // namespace

int run_detection_rates(uint64_t seed) {
  at::set_num_threads(1);
  DetectionCounts detections;
  DetectionCounts false_positives;
  for (const Fault& fault : list_faults()) {
    if (!fault.implementation || fault.verdict != Verdict::wrong) {
      continue;
    }
    for (const int64_t length : {256, 1024, 4096}) {
      const auto c = find_triggering_case(fault, length, seed);
      if (!c) {
        continue;
      }
      const Contract& contract = fault.implementation->contract;
      const EvaluationCase evaluation(*c, contract);
      const std::vector<bool> failures = evaluation.evaluate_tolerances(
          make_mesh_runner(*fault.implementation), contract.precision);
      // This fault's outputs are correct, so it does not test a tolerance.
      if (fault.cause != "changed-input") {
        detections.add_result(failures);
      }
      count_false_positives(evaluation, fault, 1024 / length, false_positives);
      std::println("{} {} {}", join(std::vector<int>(failures.begin(), failures.end()), ""),
                   fault.name, to_text(*c));
    }
  }
  std::vector<std::string> names;
  std::ranges::transform(list_baseline_tolerances(), std::back_inserter(names),
                         &BaselineTolerance::name);
  names.insert(names.end(), {"shardcheck's bound on N(0, 1) alone", "shardcheck"});
  std::println("\n| Tolerance | Faults detected, of {} | False positives, in {} |\n|---|---|---|",
               detections.run_count, false_positives.run_count);
  for (size_t n = 0; n < names.size(); ++n) {
    std::println("| {} | {} | {} |", names[n], detections.failure_counts[n],
                 false_positives.failure_counts[n]);
  }
  return false_positives.failure_counts.back() == 0 ? 0 : 1;
}

}  // namespace shardcheck::calibration
