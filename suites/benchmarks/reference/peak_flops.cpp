#include "peak_flops.h"

#include <benchmark/benchmark.h>

#include <chrono>
#include <future>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "peak_flops.cpp"
#define HWY_DISABLED_TARGETS (HWY_ALL_SVE | HWY_RVV)
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardcheck::benchmarks::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// Runs `step_count` rounds of FMAs, and returns the FLOP count.
double run_fmas(int step_count) {
  // Enough independent accumulators to hide the FMA latency; few enough for 16 registers.
  constexpr int accumulator_count = 12;
  const hn::ScalableTag<double> d;
  double factor = 0.999;
  benchmark::DoNotOptimize(factor);
  hn::Vec<decltype(d)> sums[accumulator_count];
  HWY_UNROLL(12)
  for (int n = 0; n < accumulator_count; ++n) {
    sums[n] = hn::Iota(d, n);
  }
  for (int step = 0; step < step_count; ++step) {
    HWY_UNROLL(12)
    for (auto& sum : sums) {
      sum = hn::MulAdd(sum, hn::Set(d, factor), hn::Set(d, 0.1));
    }
  }
  double total = 0;
  HWY_UNROLL(12)
  for (const auto& sum : sums) {
    total += hn::ReduceSum(d, sum);
  }
  benchmark::DoNotOptimize(total);
  return 2.0 * accumulator_count * step_count * static_cast<double>(hn::Lanes(d));
}

}  // namespace
}  // namespace shardcheck::benchmarks::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardcheck::benchmarks {

HWY_EXPORT(run_fmas);

double measure_fma_peak(int thread_count) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::future<double>> futures(thread_count);
  for (auto& future : futures) {
    future =
        std::async(std::launch::async, [] { return HWY_DYNAMIC_DISPATCH(run_fmas)(40'000'000); });
  }
  double flop_count = 0;
  for (auto& future : futures) {
    flop_count += future.get();
  }
  return flop_count /
         std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace shardcheck::benchmarks
#endif
