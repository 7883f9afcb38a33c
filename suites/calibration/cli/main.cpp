// Produces the measurements in docs/verdicts.md, docs/equivalence.md and docs/performance.md.

#include "subcommands.h"

#include <CLI/CLI.hpp>

#include <cstdio>

int main(int argc, char** argv) {
  using namespace shardcheck::calibration;
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);  // Shows progress when redirected to a file.
  CLI::App app("Measures shardcheck's false-positive and fault-detection rates");
  app.require_subcommand(1);
  int status = 0;

  SoakOptions options = {.run_count = 100'000};
  CLI::App* soak = app.add_subcommand("soak", "Count false positives on correct implementations");
  soak->add_option("--runs", options.run_count);
  soak->add_option("--seed", options.seed);
  soak->add_option("--max-pairs", options.max_pair_count, "Skip cases with more query-key pairs");
  soak->add_flag("--error-ratios", options.compute_ratios,
                 "List the runs with the largest error ratios");
  soak->callback([&] { status = run_attention_soak(options); });

  uint64_t seed = 0;
  CLI::App* rates =
      app.add_subcommand("detection-rates", "Compare with other libraries' tolerances");
  rates->add_option("--seed", seed);
  rates->callback([&] { status = run_detection_rates(seed); });

  std::string filter;
  bool verbose = false;
  CLI::App* diagnosis = app.add_subcommand("diagnosis-accuracy", "Diagnose every registered fault");
  diagnosis->add_option("filter", filter, "Substring of the fault names");
  diagnosis->add_option("--seed", seed);
  diagnosis->add_flag("--verbose", verbose, "Print every report");
  diagnosis->callback([&] { status = run_diagnosis_accuracy(filter, seed, verbose); });

  uint64_t first_seed = 100;
  uint64_t seed_count = 5;
  CLI::App* layer_soak =
      app.add_subcommand("layer-soak", "Measure the error ratios of correct layers");
  layer_soak->add_option("--first-seed", first_seed)->capture_default_str();
  layer_soak->add_option("--seeds", seed_count)->capture_default_str();
  layer_soak->add_option("--filter", filter, "Substring of the function names");
  layer_soak->callback([&] { status = run_layer_soak(first_seed, seed_count, filter); });

  app.add_subcommand("detection-thresholds", "Find the smallest detected errors")->callback([&] {
    status = run_detection_thresholds();
  });

  int64_t run_count = 1'000'000;
  CLI::App* leak_soak = app.add_subcommand(
      "leak-soak", "Run checks repeatedly, and monitor memory, threads and file descriptors");
  leak_soak->add_option("--runs", run_count);
  leak_soak->add_option("--seed", seed);
  bool kill_ranks = false;
  leak_soak->add_flag("--kill-ranks", kill_ranks, "Use process ranks, and kill them at random");
  leak_soak->callback([&] { status = run_leak_soak(run_count, seed, kill_ranks); });

  CLI11_PARSE(app, argc, argv);
  return status;
}
