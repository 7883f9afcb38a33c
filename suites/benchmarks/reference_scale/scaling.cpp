// Measures how the reference kernel's time and memory scale with the problem size.

#include <shardcheck/reference/attention.h>

#include <ATen/ATen.h>
#include <benchmark/benchmark.h>
#include <sys/resource.h>

namespace shardcheck::benchmarks {
namespace {

/// One head with head_dim 64, in bf16.
struct BenchmarkInputs {
  BenchmarkInputs(int64_t seq_len, AttentionOptions options, bool backward)
      : problem({1, seq_len, seq_len, 1, 1, 64, 64}, std::move(options)),
        q(at::randn(make_shape(problem.get_options().layout, 1, seq_len, 1, 64), at::kBFloat16)),
        k(at::randn_like(q)),
        v(at::randn_like(q)),
        dout(backward ? at::randn_like(q) : at::Tensor()) {}

  Problem problem;
  at::Tensor q, k, v, dout;
};

/// Times the full attention. peak_MB is process-wide, so measure each case in a separate process.
void time_attention(benchmark::State& state, const BenchmarkInputs& x) {
  for ([[maybe_unused]] const auto iteration : state) {
    benchmark::DoNotOptimize(attention(x.problem, x.q, x.k, x.v, x.dout));
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  state.counters["peak_MB"] = static_cast<double>(usage.ru_maxrss) * 1024 / 1e6;
}

void time_causal(benchmark::State& state) {
  time_attention(state, {state.range(0), {.mask = {.causal = true}}, state.range(1) != 0});
}

/// Times sliding-window attention with RoPE, forward and backward.
void time_window(benchmark::State& state) {
  time_attention(
      state,
      {state.range(0), {.mask = {.causal = true, .window = {511, -1}}, .rope = Rope{}}, true});
}

/// Times packed causal documents of 24 tokens each, forward and backward.
void time_documents(benchmark::State& state) {
  const std::vector<int64_t> lens(state.range(0), 24);
  time_attention(state, {24 * state.range(0),
                         {.layout = Layout::thd, .q = {.lens = lens}, .mask = {.causal = true}},
                         true});
}

/// Times 256 evenly spaced queries under a causal mask.
void time_sampled_queries(benchmark::State& state) {
  const int64_t seq_len = state.range(0);
  const BenchmarkInputs x(seq_len, {.mask = {.causal = true}}, false);
  const at::Tensor query_indices = at::arange(seq_len - 1, 0, -seq_len / 256);
  for ([[maybe_unused]] const auto iteration : state) {
    benchmark::DoNotOptimize(attention_rows(x.problem, query_indices, x.q, x.k, x.v));
  }
}

void use_wall_time(benchmark::Benchmark* registration) {
  registration->UseRealTime()->Unit(benchmark::kMillisecond);
}

// Warm up, because first-touch page faults can take longer than these calls.
BENCHMARK(time_window)
    ->Name("window")
    ->Arg(1 << 14)
    ->Arg(10 << 14)
    ->MinWarmUpTime(2)
    ->MinTime(2)
    ->Apply(use_wall_time);
BENCHMARK(time_documents)
    ->Name("documents")
    ->Arg(1000)
    ->Arg(10000)
    ->MinWarmUpTime(1)
    ->Apply(use_wall_time);
BENCHMARK(time_sampled_queries)->Name("rows")->Arg(1 << 17)->Arg(1 << 20)->Apply(use_wall_time);
// The arguments are seq_len and whether to run the backward pass.
BENCHMARK(time_causal)
    ->Name("causal")
    ->ArgsProduct({{4096, 40960}, {1}})
    ->ArgsProduct({{1 << 17}, {0, 1}})
    ->Apply(use_wall_time);

}  // namespace
}  // namespace shardcheck::benchmarks
