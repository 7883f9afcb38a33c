#include "subcommands.h"

#include <shardcheck/check.h>
#include <shardcheck/faults.h>
#include <shardcheck/internal/join.h>
#include <shardcheck/serialization.h>

#include <format>
#include <print>
#include <vector>

namespace shardcheck::calibration {

int run_diagnosis_accuracy(const std::string& filter, uint64_t seed, bool verbose) {
  int fault_count = 0;
  int detected_count = 0;
  int single_entry_count = 0;
  int wrong_count = 0;
  int diagnosed_count = 0;
  int unexpected_count = 0;
  for (const Fault& fault : list_faults()) {
    if (!fault.implementation || !fault.name.contains(filter)) {
      continue;
    }
    const Implementation& implementation = *fault.implementation;
    Report report =
        check(implementation, generate_sweep(implementation.contract, Sweep::quick, seed));
    const auto is_expected = [&](const Failure& failure) { return failure.cause == fault.cause; };
    std::vector<std::string> entries;
    for (const Failure& failure : report.failures) {
      const bool is_unexpected = !failure.cause.empty() && !is_expected(failure);
      unexpected_count += is_unexpected ? 1 : 0;
      entries.push_back(std::format(
          "{} x{}{}", failure.cause.empty() ? to_string(failure.verdict) : failure.cause,
          failure.count, is_unexpected ? " (UNEXPECTED)" : ""));
    }
    ++fault_count;
    detected_count += report.verdict == fault.verdict ? 1 : 0;
    single_entry_count += report.failures.size() == 1 ? 1 : 0;
    if (fault.verdict == Verdict::wrong) {
      ++wrong_count;
      diagnosed_count += !report.failures.empty() && is_expected(report.failures[0]) ? 1 : 0;
    }
    std::println("{:<36} {}", implementation.name,
                 entries.empty() ? "MISSED" : join(entries, ", "));
    if (verbose) {
      report.not_tried.clear();
      std::println("{}", to_text(report));
    }
  }
  std::println("Detected {} of {} faults, {} of them in a single entry.", detected_count,
               fault_count, single_entry_count);
  std::println(
      "Of the {} that give wrong results, {} get the expected cause; {} entries have an unexpected "
      "cause.",
      wrong_count, diagnosed_count, unexpected_count);
  return detected_count == fault_count && unexpected_count == 0 ? 0 : 1;
}

}  // namespace shardcheck::calibration
