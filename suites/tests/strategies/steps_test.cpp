#include "rank_helpers.h"

#include <shardcheck/strategies/block.h>
#include <shardcheck/strategies/exchange.h>
#include <shardcheck/strategies/shape_cache.h>

#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <memory>

namespace shardcheck::strategies {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

Partial make_scalar_partial(double out, double lse) {
  return {at::tensor({out}).view({1, 1, 1, 1}), at::tensor({lse}).view({1, 1, 1})};
}

void expect_partial(const Partial& actual, double out, double lse) {
  EXPECT_NEAR(actual.out.item<double>(), out, 1e-11);
  EXPECT_DOUBLE_EQ(actual.lse.item<double>(), lse);
}

TEST(MergePartials, LargeOrInfiniteLseGivesExactResult) {
  const Partial masked = make_scalar_partial(0, -infinity);
  const Partial small = make_scalar_partial(5, -5000);
  const Partial large = make_scalar_partial(5, 5000 + std::log(3));
  expect_partial(merge_partials(make_scalar_partial(1, 5000), large), 4, 5000 + std::log(4));
  expect_partial(merge_partials(masked, small), 5, -5000);
  expect_partial(merge_partials(small, masked), 5, -5000);
  expect_partial(merge_partials(masked, masked), 0, -infinity);
}

AttentionBlock make_test_block(const AttentionOptions& options, const IndexMap& q_indices,
                               const IndexMap& kv_indices) {
  const AttentionShape shape = {.q_rows = 6, .kv_rows = 6};
  const at::Tensor q = at::ones({1, 1, std::ssize(q_indices), 1});
  const at::Tensor kv = at::ones({1, 1, std::ssize(kv_indices), 1});
  return {{q, kv, kv}, std::make_shared<Problem>(shape, options), q_indices, kv_indices};
}

TEST(MakeScoreOptions, EachBlockGetsSmallestSufficientMask) {
  const AttentionOptions causal = {.mask = {.causal = true}};
  const ScoreOptions unmasked = make_score_options(make_test_block(causal, {3, 4, 5}, {0, 1, 2}));
  EXPECT_FALSE(unmasked.causal || unmasked.mask.defined());
  const ScoreOptions diagonal =
      make_score_options(make_test_block(causal, {4, 5, padding_index}, {4, 5, padding_index}));
  EXPECT_TRUE(diagonal.causal && !diagonal.mask.defined());
  EXPECT_TRUE(is_fully_masked(make_test_block(causal, {0, 1, 2}, {3, 4, 5})));

  const ScoreOptions padded =
      make_score_options(make_test_block({}, {padding_index, 0, 1}, {0, 1, padding_index, 2}));
  EXPECT_THAT(padded.mask.sizes(), testing::ElementsAre(1, 1, 1, 4));
  const ScoreOptions zigzag = make_score_options(make_test_block(causal, {0, 5}, {1, 4}));
  EXPECT_THAT(zigzag.mask.sizes(), testing::ElementsAre(1, 1, 2, 2));
}

TEST(PadToSize, NegativeAxisCountsFromTheEnd) {
  const at::Tensor x = at::ones({2, 3});
  EXPECT_TRUE(pad_to_size(x, -1, 5).equal(pad_to_size(x, 1, 5)));
}

TEST(ShapeCache, EachRequestExchangesSizesOnce) {
  const RunResult run = run_on_threads(2, [](const ProcessGroupPtr& group) {
    ShapeCache cache;
    const int rank = group->getRank();
    EXPECT_EQ(cache.get(0, group, 5 - rank, 0, at::kCPU).q, (SplitSizes{5, 4}));
    EXPECT_EQ(cache.get(1, group, 5, rank, at::kCPU).q, (SplitSizes{5, 5}));
    EXPECT_EQ(cache.get(1, group, 5, rank, at::kCPU).kv, (SplitSizes{0, 1}));
  });
  ASSERT_EQ(run.outcome, RunStatus::completed) << run.message;
  EXPECT_EQ(run.trace.ranks[0].size(), 2);
}

TEST(ShapeCache, ShapeChangeWithinRequestThrows) {
  const RunResult run = run_on_threads(2, [](const ProcessGroupPtr& group) {
    ShapeCache cache;
    cache.get(0, group, 5, 5, at::kCPU);
    cache.get(0, group, 5 + group->getRank(), 5, at::kCPU);
  });
  EXPECT_EQ(run.rank, 1);
  EXPECT_THAT(run.message, testing::HasSubstr("new shapes need a new request"));
}

}  // namespace
}  // namespace shardcheck::strategies
