#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <limits>
#include <string>
#include <thread>
#include <vector>

namespace shardcheck::benchmarks {

/// Returns the minimum time of `call` over a 15 ms burst, since noise only increases a time. It
/// first sleeps until the previous call's worker threads stop spinning.
inline double time_burst(const std::function<void()>& call) {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  std::this_thread::sleep_for(5ms);
  Clock::duration min_time = Clock::duration::max();
  for (const auto end = Clock::now() + 15ms; Clock::now() < end;) {
    const auto start = Clock::now();
    call();
    min_time = std::min(min_time, Clock::now() - start);
  }
  return std::chrono::duration<double>(min_time).count();
}

/// Times every call in each iteration of `state`, so that noise affects all calls equally. Returns
/// each call's minimum time in seconds. The iteration time reported is that of `calls[0]`.
inline std::vector<double> time_interleaved(benchmark::State& state,
                                            const std::vector<std::function<void()>>& calls) {
  std::vector<double> min_time(calls.size(), std::numeric_limits<double>::infinity());
  for ([[maybe_unused]] const auto iteration : state) {
    for (size_t n = 0; n < calls.size(); ++n) {
      const double time = time_burst(calls[n]);
      min_time[n] = std::min(min_time[n], time);
      if (n == 0) {
        state.SetIterationTime(time);
      }
    }
  }
  return min_time;
}

/// Registers a benchmark whose `run` calls `time_interleaved`.
inline void register_interleaved(const std::string& name, int iteration_count,
                                 const std::function<void(benchmark::State&)>& run) {
  benchmark::RegisterBenchmark(name, run)
      ->UseManualTime()
      ->Iterations(iteration_count)
      ->Unit(benchmark::kMicrosecond);
}

}  // namespace shardcheck::benchmarks
