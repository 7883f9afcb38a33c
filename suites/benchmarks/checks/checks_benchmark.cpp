// Times checks and their stages, for ci/bench.

#include <shardcheck/calibration/rounding_variants.h>
#include <shardcheck/check.h>
#include <shardcheck/internal/compare_outputs.h>
#include <shardcheck/internal/compare_recordings.h>
#include <shardcheck/internal/file_io.h>
#include <shardcheck/runner.h>
#include <shardcheck/serialization.h>
#include <shardcheck/strategies.h>

#include <ATen/ATen.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <limits>
#include <numeric>
#include <print>

namespace shardcheck::benchmarks {
namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

/// Prints the duration and the report of one `check`, as JSON.
int time_check(const Implementation& strategy, const std::vector<Case>& cases, Backend backend) {
  const CheckOptions options = {.backend = backend};
  check(strategy, std::vector{cases.front()}, options);  // Triggers LibTorch's lazy initialization.
  const auto start = Clock::now();
  const Report report = check(strategy, cases, options);
  const std::chrono::duration<double> elapsed = Clock::now() - start;
  std::println(R"({{"seconds": {}, "report": {}}})", elapsed.count(), to_json(report));
  return report.ok() ? 0 : 1;
}

/// Returns the minimum time of `function` in ms, over at least two calls and 50 ms.
double measure_min_ms(const auto& function) {
  double min_ms = std::numeric_limits<double>::infinity();
  double total_ms = 0;
  for (int call = 0; call < 2 || total_ms < 50; ++call) {
    const auto start = Clock::now();
    function();
    const double elapsed_ms = Milliseconds(Clock::now() - start).count();
    min_ms = std::min(min_ms, elapsed_ms);
    total_ms += elapsed_ms;
  }
  return min_ms;
}

/// Prints the time to compare the outputs of `variant` on a case, relative to the reference's time.
int run_comparison_cost(const std::string& variant, const std::string& case_text) {
  const ShardingPlan plan = make_plan(parse_case(case_text));
  double total_reference_ms = 0;
  double total_compare_ms = 0;
  bool verdicts_match = true;
  std::println("{:<10} {:>10} {:>10} {:>10} {:>6} {:>12}  (ms)", "input", "generate", "reference",
               "compare", "ratio", "if all wrong");
  for (const std::string& name : list_input_names(plan, {})) {
    GlobalInputs inputs;
    AttentionResult reference;
    const double generate_ms = measure_min_ms([&] { inputs = make_inputs(plan, {}, name); });
    const double reference_ms =
        measure_min_ms([&] { reference = compute_reference(plan, inputs); });
    Output output =
        calibration::compute_attention(calibration::find_variant(variant), plan, inputs);
    std::vector<Output> rank_outputs = split_output(plan, output);
    const double compare_ms = measure_min_ms(
        [&] { verdicts_match &= !compare_outputs(plan, {}, inputs, reference, rank_outputs); });
    output.out = output.out + 1;
    rank_outputs = split_output(plan, output);
    const double mismatch_ms = measure_min_ms(
        [&] { verdicts_match &= !!compare_outputs(plan, {}, inputs, reference, rank_outputs); });
    std::println("{:<10} {:10.3f} {:10.3f} {:10.3f} {:5.0f}% {:12.3f}", name, generate_ms,
                 reference_ms, compare_ms, 100 * compare_ms / reference_ms, mismatch_ms);
    total_reference_ms += reference_ms;
    total_compare_ms += compare_ms;
  }
  std::println("Comparing correct results adds {:.0f}% to the reference's time.",
               100 * total_compare_ms / total_reference_ms);
  return verdicts_match ? 0 : 1;
}

/// Milliseconds for input generation, the reference, the run on the mesh, and the comparison.
using StageTimes = std::array<double, 4>;

/// Returns the mean over all inputs of lengths 17 to 64. Clears `all_passed` on a mismatch.
StageTimes time_stages(const Implementation& strategy, RankPool& pool, int world_size,
                       bool& all_passed) {
  const Contract& contract = strategy.contract;
  StageTimes total = {};
  int run_count = 0;
  auto stage_start = Clock::now();
  const auto finish_stage = [&](size_t stage) {
    const auto now = Clock::now();
    total[stage] += Milliseconds(now - stage_start).count();
    stage_start = now;
  };
  for (int64_t length = 17; length <= 64; ++length) {
    const Case c = {.seq_lens = {length}, .mesh = world_size, .dtype = at::kFloat, .heads = 8};
    const auto plan = std::make_shared<const ShardingPlan>(make_plan(c, contract));
    for (const std::string& name : list_input_names(*plan, contract)) {
      const CaseInputs request = {plan, make_inputs(*plan, contract, name)};
      finish_stage(0);
      const AttentionResult reference = compute_reference(*plan, request.inputs);
      finish_stage(1);
      const AttentionRun run = run_requests(pool, contract, {&request, 1});
      finish_stage(2);
      all_passed &=
          !compare_outputs(*plan, contract, request.inputs, reference, run.calls.at(0).ranks);
      finish_stage(3);
      ++run_count;
    }
  }
  for (double& time : total) {
    time /= run_count;
  }
  return total;
}

double sum_stage_times(const StageTimes& stages) {
  return std::reduce(stages.begin(), stages.end());
}

/// Prints the time of each stage of a small compared run.
int run_stage_profile() {
  bool all_passed = true;
  std::println(
      "One compared run of 17 to 64 tokens, 8 heads, head_dim 16, fp32, forward; best of 5 (ms)");
  std::println("{:<8} {:>5} {:>8} {:>10} {:>9} {:>8} {:>8}", "", "ranks", "inputs", "reference",
               "strategy", "compare", "total");
  for (const char* name : {"ulysses", "ring"}) {
    const Implementation strategy = builtin_strategy(name);
    const auto pool = start_ranks(Backend::threads, make_rank_function(strategy.function));
    for (const int world_size : {4, 8}) {
      StageTimes best = time_stages(strategy, *pool, world_size, all_passed);
      for (int round = 1; round < 5; ++round) {
        best = std::ranges::min({best, time_stages(strategy, *pool, world_size, all_passed)}, {},
                                sum_stage_times);
      }
      std::println("{:<8} {:5} {:8.3f} {:10.3f} {:9.3f} {:8.3f} {:8.3f}", name, world_size, best[0],
                   best[1], best[2], best[3], sum_stage_times(best));
    }
  }
  return all_passed ? 0 : 1;
}

}  // namespace
}  // namespace shardcheck::benchmarks

int main(int argc, char** argv) {
  using namespace shardcheck;
  CLI::App app("Times checks and their stages");
  app.require_subcommand(1);
  int status = 0;

  std::string strategy;
  std::string cases_path;
  std::string backend;
  CLI::App* timing = app.add_subcommand("check", "Time one check of a built-in strategy");
  timing->add_option("strategy", strategy)->required();
  timing->add_option("cases", cases_path)->required();
  timing->add_option("backend", backend)->required();
  timing->callback([&] {
    status = benchmarks::time_check(builtin_strategy(strategy), load_cases(cases_path),
                                    parse_enum<Backend>(backend, "backend"));
  });

  std::string variant = "libtorch-flash";
  std::string case_text = "seq_lens=4096 mesh=4 heads=4 head_dim=64 backward=true";
  CLI::App* cost = app.add_subcommand("cost", "Time the comparison against the reference");
  cost->add_option("case", case_text);
  cost->add_option("--variant", variant);
  cost->callback([&] { status = benchmarks::run_comparison_cost(variant, case_text); });

  app.add_subcommand("profile", "Time each stage of small compared runs")->callback([&] {
    status = benchmarks::run_stage_profile();
  });

  CLI11_PARSE(app, argc, argv);
  return status;
}
