// Compares shard padding with uneven all-to-all splits, and the strategies with each other.

#include <shardcheck/benchmark.h>
#include <shardcheck/strategies.h>

int main(int argc, char** argv) {
  using shardcheck::builtin_strategy;
  using shardcheck::Case;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) {
    return 2;
  }

  // A length of 1 modulo the world size is the worst case for shard padding.
  for (const int64_t seq_len : {17, 257, 1024, 1025}) {
    const Case c = {.seq_lens = {seq_len}, .mesh = 8, .heads = 8, .head_dim = 64, .repeats = 8};
    shardcheck::register_benchmarks(builtin_strategy("ulysses"), {c});
    shardcheck::register_benchmarks(builtin_strategy("ulysses-padded"), {c});
  }

  for (const auto partition : {shardcheck::Partition::balanced, shardcheck::Partition::zigzag}) {
    const Case training_case = {.seq_lens = {2048},
                                .mesh = {{"ring", 2}, {"ulysses", 2}},
                                .partition = partition,
                                .heads = 8,
                                .head_dim = 64,
                                .mask = {.causal = true},
                                .backward = true};
    for (const char* name : {"ulysses", "ring", "all-gather", "hybrid"}) {
      shardcheck::register_benchmarks(builtin_strategy(name), {training_case});
    }
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
