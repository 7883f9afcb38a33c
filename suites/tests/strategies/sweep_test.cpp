#include <shardcheck/check.h>
#include <shardcheck/runner.h>
#include <shardcheck/strategies.h>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <ranges>
#include <stdexcept>
#include <string>
#include <vector>

namespace shardcheck {
namespace {

void expect_cases_pass(const std::string& name, const std::vector<Case>& cases,
                       const CheckOptions& options = {}) {
  const Report report = check(builtin_strategy(name), cases, options);
  EXPECT_TRUE(report.ok()) << report;
  EXPECT_EQ(report.passed, cases.size()) << report;
}

void expect_backward_strategies_pass(const std::vector<Case>& cases) {
  for (const char* name : {"ulysses", "ulysses-padded", "ring", "all-gather", "hybrid"}) {
    expect_cases_pass(name, cases);
  }
}

/// Checks every `stride`-th case of `sweep`, starting at a different offset for each strategy.
void expect_sweeps_pass(Sweep sweep, Backend backend, size_t stride = 1) {
  size_t offset = 0;
  for (const Implementation& strategy : list_builtin_strategies()) {
    const auto cases = generate_sweep(strategy.contract, sweep) |
                       std::views::drop(offset++ % stride) | std::views::stride(stride) |
                       std::ranges::to<std::vector>();
    expect_cases_pass(strategy.name, cases, {.backend = backend});
  }
}

TEST(QuickSweep, EveryStrategyPassesOnThreads) {
  expect_sweeps_pass(Sweep::quick, Backend::threads);
}

/// Returns `mpi` under mpiexec, and `processes` otherwise.
Backend get_process_backend() {
  return get_default_backend({});
}

TEST(SharedSweep, EveryStrategyPassesOnSeparateProcesses) {
  expect_sweeps_pass(Sweep::quick, get_process_backend(), 12);
}

// A block with more than 512 queries that needs a score or mask matrix is computed in chunks.
TEST(Strategies, ChunkedBlocksWithMaskOrSoftcapPass) {
  const Case base = {.seq_lens = {1100}, .dtype = at::kFloat, .heads = 2, .backward = true};
  Case window = base;
  window.partition = Partition::zigzag;
  window.mask = {.causal = true, .window = {100, -1}};
  window.sinks = "random";
  Case softcap = base;
  softcap.kv_heads = 1;
  softcap.softcap = 5;
  softcap.mask = {.causal = true};
  expect_cases_pass("ulysses", {window, softcap});
  expect_cases_pass("ring", {window, softcap});
}

TEST(Strategies, HeadCountsNotDivisibleByWorldSizePass) {
  expect_backward_strategies_pass(
      {{.seq_lens = {7}, .mesh = 2, .heads = 28, .kv_heads = 7, .backward = true},
       {.seq_lens = {3}, .mesh = 5, .heads = 6, .kv_heads = 1, .backward = true},
       {.seq_lens = {9}, .mesh = 4, .heads = 1, .head_dim = 1, .backward = true}});
}

TEST(Strategies, NonPositiveScaleWithCausalMaskPasses) {
  expect_cases_pass("ulysses", {{.seq_lens = {9}, .scale = 0, .mask = {.causal = true}},
                                {.seq_lens = {9}, .scale = -0.5, .mask = {.causal = true}}});
}

TEST(Strategies, ReplicatedQueriesWithBackwardPass) {
  expect_backward_strategies_pass(
      {{.seq_lens = {2}, .kv_lens = {11}, .mesh = 3, .backward = true, .replicate_q = true}});
}

TEST(Strategies, HybridPassesOnOneToThreeMeshAxes) {
  std::vector<Case> cases;
  for (const Mesh& mesh : {Mesh(2), Mesh(3), Mesh{{"ring", 4}}, Mesh{{"ulysses", 3}},
                           Mesh{{"ulysses", 2}, {"ring", 3}}, Mesh{{"a", 3}, {"b", 2}},
                           Mesh{{"a", 2}, {"b", 2}, {"c", 2}}}) {
    cases.push_back({.seq_lens = {13}, .mesh = mesh, .mask = {.causal = true}, .backward = true});
  }
  expect_cases_pass("hybrid", cases);
}

TEST(Strategies, DecodeRejectsBackwardAndShardedQueries) {
  const auto get_error = [](const Case& c) {
    return check(builtin_strategy("decode"), {c}, {.shrink = false}).failures.at(0).message;
  };
  EXPECT_THAT(get_error({.seq_lens = {4}, .backward = true}), testing::HasSubstr("forward only"));
  EXPECT_THAT(get_error({.seq_lens = {4}, .replicate_q = false}),
              testing::HasSubstr("replicate_q"));
}

TEST(Strategies, UnknownNameErrorListsValidNames) {
  EXPECT_THAT([] { builtin_strategy("rung"); },
              testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr("ring")));
}

TEST(DISABLED_QuickSweep, EveryStrategyPassesOnSeparateProcesses) {
  expect_sweeps_pass(Sweep::quick, get_process_backend());
}

TEST(DISABLED_FullSweep, EveryStrategyPassesOnThreads) {
  expect_sweeps_pass(Sweep::full, Backend::threads);
}

/// Creates a Qwen-Image case: a prompt whose last two tokens are masked, followed by an image.
Case make_joint_case(int64_t text_length, ImageGrid image_grid, int world_size, int64_t heads) {
  return {.seq_lens = {text_length + image_grid[0] * image_grid[1] * image_grid[2]},
          .mesh = world_size,
          .heads = heads,
          .head_dim = 128,
          .rope = Rope{.pairing = RopePairing::interleaved, .axes = {16, 56, 56}},
          .streams = {{.name = "text", .length = text_length, .visible = {text_length - 2}},
                      {.name = "image", .grid = image_grid}}};
}

void expect_padded_matches_uneven(const Case& c) {
  const AttentionRun uneven = run_once(builtin_strategy("ulysses"), c);
  const AttentionRun padded = run_once(builtin_strategy("ulysses-padded"), c);
  for (int rank = 0; rank < c.mesh.size(); ++rank) {
    const at::Tensor expected = uneven.calls.at(0).ranks[rank].out.to(at::kFloat);
    const at::Tensor actual = padded.calls.at(0).ranks[rank].out.to(at::kFloat);
    // The fp32 accumulation order differs, so the outputs may round to adjacent bf16 values.
    EXPECT_TRUE(actual.allclose(expected, /*rtol=*/0x1p-7, /*atol=*/1e-6)) << "rank " << rank;
  }
}

void expect_joint_case_passes(int64_t text_length, ImageGrid image_grid, int64_t heads) {
  for (const int world_size : {2, 3, 8}) {
    const Case c = make_joint_case(text_length, image_grid, world_size, heads);
    expect_cases_pass("ulysses", {c});
    expect_cases_pass("ulysses-padded", {c});
    expect_padded_matches_uneven(c);
  }
}

TEST(JointAttention, PaddedAndUnevenUlyssesMatchReferenceAndEachOther) {
  expect_joint_case_passes(11, {1, 5, 10}, 3);
}

TEST(JointAttention, ReplicatedTextIsCountedOnce) {
  Case c = make_joint_case(5, {1, 3, 3}, 3, 2);
  c.streams[0].replicated = true;
  c.backward = true;
  expect_backward_strategies_pass({c});
}

TEST(DISABLED_JointAttention, QwenImageAt1664By928Passes) {
  expect_joint_case_passes(107, {1, 58, 104}, 3);
}

}  // namespace
}  // namespace shardcheck
