#include <shardcheck/benchmark.h>
#include <shardcheck/strategies.h>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <stdexcept>
#include <string>
#include <vector>

namespace shardcheck {
namespace {

struct LastRunReporter : benchmark::BenchmarkReporter {
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override { last_run = runs.at(0); }

  Run last_run;
};

/// Runs one iteration of the benchmark of `implementation` on case `c`.
benchmark::BenchmarkReporter::Run run_benchmark(const Implementation& implementation,
                                                const Case& c) {
  static std::string program = "test";
  std::string flag = "--benchmark_min_time=1x";
  std::array arguments = {program.data(), flag.data()};
  int argument_count = arguments.size();
  benchmark::Initialize(&argument_count, arguments.data());
  benchmark::ClearRegisteredBenchmarks();
  register_benchmarks(implementation, {c});
  LastRunReporter reporter;
  benchmark::RunSpecifiedBenchmarks(&reporter);
  return reporter.last_run;
}

TEST(BenchmarkAdapter, CausalRingReportsBytesCallsAndImbalance) {
  const auto run = run_benchmark(builtin_strategy("ring"),
                                 {.seq_lens = {5}, .mask = {.causal = true}, .repeats = 2});
  EXPECT_THAT(run.benchmark_name(), testing::StartsWith("ring/seq_lens=5/"));
  EXPECT_EQ(run.iterations, 1);
  const int64_t token_bytes = 2 * 4 * 16 * 2;  // K and V, heads, head_dim, bf16.
  EXPECT_EQ(run.counters.at("bytes_sent").value, 2 * 5 * token_bytes);
  EXPECT_EQ(run.counters.at("max_rank_bytes").value, 2 * 3 * token_bytes);
  EXPECT_EQ(run.counters.at("calls").value, 2 * 2);
  // Rank 0's queries attend to 1 + 2 + 3 keys, and rank 1's to 4 + 5.
  EXPECT_DOUBLE_EQ(run.counters.at("imbalance").value, 9 / 7.5);
}

TEST(BenchmarkAdapter, FailingRunIsSkippedWithItsError) {
  const auto run = run_benchmark(builtin_strategy("decode"), {.seq_lens = {5}, .backward = true});
  EXPECT_TRUE(run.skipped);
  EXPECT_THAT(run.skip_message, testing::HasSubstr("forward only"));
}

TEST(BenchmarkAdapter, InvalidCaseThrowsAtRegistration) {
  EXPECT_THROW(register_benchmarks(builtin_strategy("ring"), {{.seq_lens = {-1}}}),
               std::invalid_argument);
}

}  // namespace
}  // namespace shardcheck
