#include "subcommands.h"

#include <shardcheck/check.h>
#include <shardcheck/faults.h>
#include <shardcheck/strategies.h>

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <print>
#include <random>

namespace shardcheck::calibration {
namespace {

/// The process's resource usage between checks.
struct ResourceUsage {
  int64_t run_count = 0;
  double resident_mb = 0;
  /// Live heap allocations. Unlike the resident size, this is independent of fragmentation.
  double heap_mb = 0;
  int64_t thread_count = 0;
  int64_t file_count = 0;
};

ResourceUsage measure_resource_usage(int64_t run_count) {
  const auto count_entries = [](const char* directory) {
    return std::distance(std::filesystem::directory_iterator(directory), {});
  };
  double mapped_pages = 0;
  double resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  const auto heap = mallinfo2();
  return {run_count, resident_pages * sysconf(_SC_PAGESIZE) / 1e6,
          (heap.uordblks + heap.hblkhd) / 1e6, count_entries("/proc/self/task"),
          count_entries("/proc/self/fd")};
}

/// Returns whether resource usage is stable. A pool or cache grows in one interval and a leak in
/// every interval, so the heap test uses the median growth.
bool is_usage_stable(const std::vector<ResourceUsage>& samples) {
  std::vector<double> bytes_per_run;
  for (size_t n = 1; n < samples.size(); ++n) {
    bytes_per_run.push_back(1e6 * (samples[n].heap_mb - samples[n - 1].heap_mb) /
                            (samples[n].run_count - samples[n - 1].run_count));
  }
  if (bytes_per_run.empty()) {
    return true;
  }
  std::ranges::sort(bytes_per_run);
  const ResourceUsage& baseline = samples[samples.size() / 4];
  // LibTorch leaks 128 bytes for each thread that has used a process group, about 12 bytes per
  // run here. The smallest per-run leak would add 32 bytes.
  return bytes_per_run[bytes_per_run.size() / 2] < 32 &&
         samples.back().thread_count <= baseline.thread_count &&
         samples.back().file_count <= baseline.file_count;
}

/// Samples one sixth of a quick sweep with a random seed.
std::vector<Case> sample_cases(const Contract& contract, std::mt19937_64& random) {
  std::vector<Case> cases = generate_sweep(contract, Sweep::quick, random());
  std::erase_if(cases, [&](const Case&) { return random() % 6 != 0; });
  return cases;
}

/// Wraps `implementation` so that each process rank receives SIGKILL at a random time: in user
/// code, in a collective or between runs.
Implementation with_random_sigkill(Implementation implementation) {
  implementation.function = [function = implementation.function](const Shard& x) {
    [[maybe_unused]] static const int timer_status = [] {
      sigevent kill_event = {};
      kill_event.sigev_notify = SIGEV_SIGNAL;
      kill_event.sigev_signo = SIGKILL;
      const itimerspec kill_time = {.it_value = {0, 1 + std::random_device()() % 999'999'999}};
      timer_t timer = {};
      timer_create(CLOCK_MONOTONIC, &kill_event, &timer);
      return timer_settime(timer, 0, &kill_time, nullptr);
    }();
    return function(x);
  };
  return implementation;
}

int64_t count_killed_cases(const Report& report) {
  int64_t killed_count = 0;
  for (const Failure& failure : report.failures) {
    if (failure.verdict == Verdict::crashed && failure.message.contains("SIGKILL")) {
      killed_count += failure.count;
    }
  }
  return killed_count;
}

}  // namespace

int run_leak_soak(int64_t run_count, uint64_t seed, bool kill_ranks) {
  const std::vector<Implementation> strategies = list_builtin_strategies();
  std::vector<Fault> faults = list_faults();
  std::erase_if(faults, [](const Fault& fault) { return !fault.implementation; });
  std::mt19937_64 random(seed);
  int64_t correct_run_count = 0;
  int64_t faulty_run_count = 0;
  int64_t failed_case_count = 0;
  int64_t false_positive_count = 0;
  int64_t total_killed_count = 0;
  std::vector<ResourceUsage> samples;
  std::println("{:>12} {:>11} {:>12} {:>15} {:>11} {:>8} {:>7} {:>5}", "correct runs",
               "faulty runs", "failed cases", "false positives", "resident MB", "heap MB",
               "threads", "files");
  for (size_t round = 0; correct_run_count + faulty_run_count < run_count; ++round) {
    // Process ranks are several times slower, but only they can leak file descriptors.
    const bool use_processes = random() % 16 == 0 || kill_ranks;
    const auto check_sample = [&](const Implementation& implementation) {
      return check(kill_ranks ? with_random_sigkill(implementation) : implementation,
                   sample_cases(implementation.contract, random),
                   {.backend = use_processes ? Backend::processes : Backend::threads});
    };
    const Report correct_report = check_sample(strategies[round % strategies.size()]);
    correct_run_count += correct_report.runs;
    const int64_t killed_count = kill_ranks ? count_killed_cases(correct_report) : 0;
    total_killed_count += killed_count;
    if (correct_report.passed + killed_count < correct_report.cases) {
      false_positive_count += correct_report.cases - correct_report.passed - killed_count;
      std::println("FALSE POSITIVE\n{}", to_text(correct_report));
    }
    const Report faulty_report = check_sample(*faults[round % faults.size()].implementation);
    faulty_run_count += faulty_report.runs;
    failed_case_count += faulty_report.cases - faulty_report.passed;

    constexpr int64_t sample_count = 20;
    const int64_t total_run_count = correct_run_count + faulty_run_count;
    if (total_run_count * sample_count >= (std::ssize(samples) + 1) * run_count) {
      const ResourceUsage& usage = samples.emplace_back(measure_resource_usage(total_run_count));
      std::println("{:12} {:11} {:12} {:15} {:11.0f} {:8.1f} {:7} {:5}", correct_run_count,
                   faulty_run_count, failed_case_count, false_positive_count, usage.resident_mb,
                   usage.heap_mb, usage.thread_count, usage.file_count);
    }
  }
  if (kill_ranks) {
    std::println("{} cases of correct code were reported as crashed by SIGKILL.",
                 total_killed_count);
  }
  const bool is_stable = is_usage_stable(samples);
  std::println("{} false positives; memory, threads and files {}.", false_positive_count,
               is_stable ? "are stable" : "GROW");
  return false_positive_count == 0 && is_stable ? 0 : 1;
}

}  // namespace shardcheck::calibration
