// Compares the reference kernel with PyTorch's fp64 CPU attention, on the same threads.
// docs/performance.md explains the results.

#include "interleaved_timer.h"
#include "peak_flops.h"
#include "workload.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <format>
#include <map>
#include <print>
#include <span>

namespace shardcheck::benchmarks {
namespace {

/// Storage formats of the reference's inputs. PyTorch's inputs are always fp64.
constexpr std::array storage_formats = {"fp64", "bf16", "strided"};

struct BenchmarkResult {
  /// PyTorch's time divided by the reference's, for each storage format.
  std::array<double, storage_formats.size()> speedups{};
  double flops = 0;
  /// The peak FMA rate measured with this configuration, or 0 if it was not measured.
  double peak_flops = 0;
};

BenchmarkResult compare_attention(benchmark::State& state, const BenchmarkConfig& config) {
  const Workload contiguous(config);
  const std::array workloads = {contiguous, contiguous.to_bf16(), contiguous.to_strided()};
  const std::vector<BaselineFunction> baselines = make_baselines(contiguous);
  std::vector<std::function<void()>> calls;
  calls.reserve(workloads.size() + baselines.size() + 1);
  for (const Workload& workload : workloads) {
    calls.emplace_back([&] { workload.run_reference(); });
  }
  calls.append_range(baselines);
  BenchmarkResult result;
  if (config.pattern == MaskPattern::full && config.seq_len == 4096) {
    calls.emplace_back([&] {
      result.peak_flops = std::max(result.peak_flops, measure_fma_peak(at::get_num_threads()));
    });
  }
  const std::vector<double> times = time_interleaved(state, calls);
  const auto baseline_times = std::span(times).subspan(workloads.size(), baselines.size());
  const auto fastest = std::ranges::min_element(baseline_times);

  const at::Tensor baseline_output =
      at::cat(baselines[fastest - baseline_times.begin()](), 2)[0].transpose(0, 1);
  if (!at::allclose(baseline_output, contiguous.run_reference().out, 0, 1e-12)) {
    state.SkipWithError("the reference and PyTorch outputs differ");
  }
  result.flops = contiguous.count_flops() / times[0];
  state.counters["GFLOP/s"] = result.flops / 1e9;
  state.counters["PyTorch"] = contiguous.count_flops() / *fastest / 1e9;
  for (size_t n = 0; n < storage_formats.size(); ++n) {
    result.speedups[n] = *fastest / times[n];
    state.counters[std::format("x_{}", storage_formats[n])] = result.speedups[n];
  }
  return result;
}

using BenchmarkResults = std::map<std::string, BenchmarkResult>;

/// Registers `config` with and without backward. Stores the results in `results` unless it is null.
void register_config(const std::string& group, BenchmarkConfig config,
                     BenchmarkResults* results = nullptr) {
  for (const bool backward : {false, true}) {
    // PyTorch's flash kernel has no gradient for its mask.
    if (backward && config.pattern == MaskPattern::bias) {
      continue;
    }
    config.backward = backward;
    register_interleaved(group + "/" + config.get_name(), config.seq_len > 2048 ? 3 : 5,
                         [=](benchmark::State& state) {
                           const BenchmarkResult result = compare_attention(state, config);
                           if (results != nullptr) {
                             (*results)[config.get_name()] = result;
                           }
                         });
  }
}

void register_configs(BenchmarkResults& grid) {
  using enum MaskPattern;
  for (const MaskPattern pattern : {full, causal, window, documents}) {
    for (const int64_t seq_len : {128, 1024, 4096}) {
      for (const int64_t head_dim : {64, 128}) {
        register_config("grid", {pattern, seq_len, seq_len == 4096 ? 4 : 8, head_dim}, &grid);
      }
    }
  }
  for (const MaskPattern pattern : {chunked, prefix, key_mask, dense, bias, alibi}) {
    register_config("masks", {pattern, 1024});
  }
  for (const BenchmarkConfig& config :
       {BenchmarkConfig{full, 5, 8, 16}, BenchmarkConfig{full, 17, 8, 16},
        BenchmarkConfig{causal, 60, 8, 16}, BenchmarkConfig{full, 77},
        BenchmarkConfig{full, 1531, 3, 80}, BenchmarkConfig{causal, 333, 5, 40},
        BenchmarkConfig{full, 901, 2, 256}, BenchmarkConfig{causal, 3001, 1},
        BenchmarkConfig{window, 3001, 1},
        BenchmarkConfig{.pattern = documents, .seq_len = 4096, .document_count = 512}}) {
    register_config("sizes", config);
  }
}

void print_summary(const BenchmarkResults& grid) {
  if (grid.empty()) {
    return;
  }
  std::print(stderr, "\n{} grid configurations on {} threads\n", grid.size(),
             at::get_num_threads());
  for (size_t n = 0; n < storage_formats.size(); ++n) {
    const auto get_speedup = [&](const BenchmarkResults::value_type& entry) {
      return entry.second.speedups[n];
    };
    double log_sum = 0;
    for (const auto& entry : grid) {
      log_sum += std::log(get_speedup(entry));
    }
    const auto lowest = std::ranges::min_element(grid, {}, get_speedup);
    std::print(stderr, "from {} inputs: geometric mean {:.2f}x, lowest {:.2f}x ({})\n",
               storage_formats[n], std::exp(log_sum / static_cast<double>(grid.size())),
               get_speedup(*lowest), lowest->first);
  }
  double peak_flops = 0;
  for (const auto& [name, result] : grid) {
    peak_flops = std::max(peak_flops, result.peak_flops);
  }
  for (const auto& [name, result] : grid) {
    if (result.peak_flops > 0) {
      std::print(stderr, "{}: {:.1f}% of the FMA peak of {:.0f} GFLOP/s\n", name,
                 100 * result.flops / peak_flops, peak_flops / 1e9);
    }
  }
}

}  // namespace
}  // namespace shardcheck::benchmarks

int main(int argc, char** argv) {
  // LLVM's OpenMP threads spin for 200 ms after a PyTorch call, competing with the reference.
  // 2 ms still keeps them spinning between consecutive PyTorch calls.
  setenv("KMP_BLOCKTIME", "2", 0);
  // Retain freed memory, so that page faults do not affect either time.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) {
    return 2;
  }
  shardcheck::benchmarks::BenchmarkResults grid;
  shardcheck::benchmarks::register_configs(grid);
  benchmark::RunSpecifiedBenchmarks();
  shardcheck::benchmarks::print_summary(grid);
}
