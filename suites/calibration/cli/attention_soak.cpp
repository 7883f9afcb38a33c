#include "subcommands.h"

#include <ATen/Parallel.h>

#include <functional>
#include <map>
#include <print>
#include <string>

namespace shardcheck::calibration {
namespace {

/// Run descriptions, in descending order of error ratio.
using RunsByRatio = std::multimap<double, std::string, std::greater<>>;

/// Adds a run to `runs`, and keeps the 12 with the largest ratios.
void add_run(RunsByRatio& runs, double ratio, const std::string& tensor, const SoakRun& run) {
  runs.emplace(ratio, tensor + " " + run.description);
  if (runs.size() > 12) {
    runs.erase(std::prev(runs.end()));
  }
}

void print_runs(const RunsByRatio& runs, const char* scope) {
  std::println("Largest error ratios on {}:", scope);
  for (const auto& [ratio, description] : runs) {
    std::println("  {:.2f} {}", ratio, description);
  }
}

}  // namespace

int run_attention_soak(const SoakOptions& options) {
  // The tensors are too small to benefit from intra-op parallelism.
  at::set_num_threads(1);
  int64_t run_count = 0;
  int64_t false_positive_count = 0;
  RunsByRatio row_ratios;
  RunsByRatio average_ratios;
  run_soak(options, [&](const SoakRun& run) {
    if (!run.mismatch_message.empty()) {
      ++false_positive_count;
      std::println("FALSE POSITIVE {}\n  {}", run.description, run.mismatch_message);
    }
    add_run(row_ratios, run.error_ratios.row, run.error_ratios.row_tensor, run);
    add_run(average_ratios, run.error_ratios.average, run.error_ratios.average_tensor, run);
    ++run_count;
    if (run_count % 10'000 == 0 || run_count == options.run_count) {
      std::println("{} false positives in {} runs", false_positive_count, run_count);
    }
  });
  if (options.compute_ratios) {
    print_runs(row_ratios, "single rows");
    print_runs(average_ratios, "averages");
  }
  return false_positive_count == 0 ? 0 : 1;
}

}  // namespace shardcheck::calibration
