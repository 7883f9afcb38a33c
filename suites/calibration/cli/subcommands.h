#pragma once

#include <shardcheck/calibration/soak.h>

#include <cstdint>
#include <string>

namespace shardcheck::calibration {

// Each run_* function implements one subcommand: it prints results and returns the exit status.

/// Counts false positives on correct attention implementations.
int run_attention_soak(const SoakOptions& options);

/// Counts detected faults and false positives under shardcheck's and the baseline tolerances.
int run_detection_rates(uint64_t seed);

/// Prints the diagnosed causes for each fault whose name contains `filter`.
int run_diagnosis_accuracy(const std::string& filter, uint64_t seed, bool verbose);

/// Finds the smallest relative errors that are detected.
int run_detection_thresholds();

/// Prints the maximum error ratio of correct layers over the quick sweeps of `seed_count` seeds.
int run_layer_soak(uint64_t first_seed, uint64_t seed_count, const std::string& filter);

/// Checks strategies and faults repeatedly while monitoring memory, threads and file descriptors.
int run_leak_soak(int64_t run_count, uint64_t seed, bool kill_ranks);

}  // namespace shardcheck::calibration
