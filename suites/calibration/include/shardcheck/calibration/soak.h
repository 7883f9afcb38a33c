#pragma once

#include <shardcheck/internal/compare_outputs.h>
#include <shardcheck/internal/inputs.h>
#include <shardcheck/internal/plan.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace shardcheck::calibration {

/// Lists the stress inputs: realistic data on which rounding errors are strongly correlated.
std::vector<std::string> list_stress_input_names();
/// Generates the inputs called `name`: a stress input, or any name that `make_inputs` accepts.
GlobalInputs make_soak_inputs(const ShardingPlan& plan, const std::string& name);

/// The comparison result of one rounding variant on one input.
struct SoakRun {
  /// The variant name, precision profile, input name and case.
  std::string description;
  /// Empty if the outputs are within tolerance.
  std::string mismatch_message;
  ErrorRatios error_ratios;
};

struct SoakOptions {
  uint64_t seed = 0;
  int64_t run_count = 1000;
  /// Cases with more query-key pairs than this, summed over heads, are skipped.
  double max_pair_count = 1e9;
  /// Whether to compute `SoakRun::error_ratios`, which is slow.
  bool compute_ratios = false;
};

/// Runs random variants on the inputs of random cases, and calls `on_result` after each run.
void run_soak(const SoakOptions& options, const std::function<void(const SoakRun&)>& on_result);

}  // namespace shardcheck::calibration
