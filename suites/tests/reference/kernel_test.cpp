#include "samples.h"

#include <shardcheck/reference/dense_mask.h>

#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <cmath>
#include <limits>

namespace shardcheck::test {
namespace {

constexpr double quiet_nan = std::numeric_limits<double>::quiet_NaN();
constexpr double inf = std::numeric_limits<double>::infinity();

void expect_kernel_matches_naive(int count, const SampleLimits& limits) {
  for_each_simd_target([&] {
    check_property(count, [&] {
      const Sample x = generate_sample(limits);
      EXPECT_TRUE(is_close(x.run_kernel(), x.run_naive()));
    });
  });
}

TEST(Kernel, MatchesNaiveWithRandomOptions) {
  expect_kernel_matches_naive(400, {});
}

TEST(Kernel, MatchesNaiveWithMultipleBlocksAndTiles) {
  expect_kernel_matches_naive(60, {.max_seq_len = 330, .max_head_dim = 12});
}

TEST(Kernel, MatchesNaiveWithLargeHeadDims) {
  expect_kernel_matches_naive(25, {.max_seq_len = 36, .max_head_dim = 512});
}

TEST(Kernel, MatchesNaiveForEveryHeadDim) {
  for (int64_t head_dim = 1; head_dim <= 512; ++head_dim) {
    const Sample x = make_sample({1, 3, 5, 1, 1, head_dim, 513 - head_dim});
    ASSERT_TRUE(is_close(x.run_kernel(), x.run_naive())) << head_dim;
  }
}

TEST(Kernel, ForwardResultsAreIdenticalWithoutBackward) {
  check_property(100, [] {
    Sample x = generate_sample({.max_seq_len = 200, .max_head_dim = 8});
    const AttentionResult with_backward = x.run_kernel();
    x.dout.reset();
    EXPECT_TRUE(is_close(x.run_kernel(), {.out = with_backward.out, .lse = with_backward.lse}, 0));
  });
}

TEST(Kernel, MatchesNaiveAboveTheWeightCacheLimit) {
  const Sample x = make_sample({1, 40, 9000, 2, 1, 4, 4},
                               {.mask = {.causal = true, .align = MaskAlignment::bottom_right}});
  EXPECT_TRUE(is_close(x.run_kernel(), x.run_naive()));
}

TEST(Kernel, MatchesNaiveWhenScoresOverflowExp) {
  for_each_simd_target([] {
    for (const double scale : {-1e6, 1000.0, 1e300}) {
      Sample x = make_sample({1, 50, 300, 1, 1, 1, 3}, {.scale = scale});
      x.q = x.q.sign();
      x.dout.reset();
      EXPECT_TRUE(is_close(x.run_kernel(), x.run_naive())) << scale;
    }
  });
}

TEST(Kernel, ExpIsAccurateToAFewUlps) {
  // With scores 0 and s, and values 0 and 1, the output is exp(s) / (1 + exp(s)).
  const at::Tensor scores = -at::logspace(-8, std::log10(680), 20000, 10, at::kDouble);
  const at::Tensor keys = at::arange(2, at::kDouble).view({1, 2, 1, 1});
  for_each_simd_target([&] {
    const at::Tensor out = attention(scores.view({1, -1, 1, 1}), keys, keys).out;
    double max_error = 0;
    for (int64_t n = 0; n < scores.numel(); ++n) {
      const long double weight = expl(scores.const_data_ptr<double>()[n]);
      max_error = std::max<double>(
          max_error, std::abs(out.const_data_ptr<double>()[n] * (1 + weight) / weight - 1));
    }
    EXPECT_LT(max_error, 2.5 * std::numeric_limits<double>::epsilon());
  });
}

/// Returns `x` with `value` at the tokens where `is_valid` [batch, seq_len] is false.
at::Tensor fill_invalid_tokens(const at::Tensor& x, Layout layout, const at::Tensor& is_valid,
                               double value) {
  return from_bshd(as_bshd(x, layout).masked_fill(~is_valid.unsqueeze(-1).unsqueeze(-1), value),
                   layout);
}

TEST(Kernel, IgnoresNonFinitePaddingAndMaskedKeys) {
  check_property(200, [] {
    Sample x = generate_sample();
    const AttentionResult expected = x.run_kernel();
    const Problem problem = x.make_problem();
    const at::Tensor is_attended = boolean_mask(problem).any(2).any(1);
    const at::Tensor is_valid_query = at::zeros({x.shape.batch, x.shape.q_rows}, at::kBool);
    for (const auto& [batch, start, length] : problem.get_q_layout().spans) {
      is_valid_query[batch].narrow(0, start, length).fill_(true);
    }
    const double nonfinite_value = generate_int(0, 1) == 0 ? quiet_nan : inf;
    x.q = fill_invalid_tokens(x.q, x.options.layout, is_valid_query, nonfinite_value);
    x.dout = fill_invalid_tokens(x.dout, x.options.layout, is_valid_query, nonfinite_value);
    x.k = fill_invalid_tokens(x.k, x.options.layout, is_attended, nonfinite_value);
    x.v = fill_invalid_tokens(x.v, x.options.layout, is_attended, nonfinite_value);
    EXPECT_TRUE(is_close(x.run_kernel(), expected, 0));
    EXPECT_TRUE(is_close(x.run_naive(), expected));
  });
}

TEST(Kernel, PropagatesNanFromAttendedTokens) {
  for_each_simd_target([] {
    for (const std::optional<double> softcap : {std::optional<double>(), std::optional(5.0)}) {
      for (at::Tensor Sample::* input : {&Sample::q, &Sample::k, &Sample::v}) {
        Sample x = make_sample({1, 200, 200, 1, 1, 8, 8}, {.softcap = softcap});
        (x.*input)[0][5].fill_(quiet_nan);
        EXPECT_TRUE(x.run_kernel().out[0][5].isnan().all().item<bool>());
      }
    }
  });
}

TEST(Kernel, FullyMaskedQueryHasZeroOutputAndNegativeInfiniteLse) {
  const Sample x = make_sample({1, 5, 2, 1, 1, 4, 4},
                               {.mask = {.causal = true, .align = MaskAlignment::bottom_right}});
  for (const AttentionResult& result : {x.run_kernel(), x.run_naive()}) {
    EXPECT_TRUE(result.out.narrow(1, 0, 3).eq(0).all().item<bool>());
    EXPECT_TRUE(result.dq.narrow(1, 0, 3).eq(0).all().item<bool>());
    EXPECT_TRUE(result.lse.narrow(2, 0, 3).eq(-inf).all().item<bool>());
    EXPECT_TRUE(is_close(result.out[0][3], x.v[0][0], 0));
  }
}

TEST(Kernel, AcceptsEmptyTensors) {
  for (const AttentionShape& shape :
       {AttentionShape{0, 3, 3}, AttentionShape{2, 0, 3}, AttentionShape{2, 3, 0}}) {
    const Sample x = make_sample(shape);
    EXPECT_TRUE(is_close(x.run_kernel(), x.run_naive(), 0));
    EXPECT_EQ(x.run_kernel().out.count_nonzero().item<int64_t>(), 0);
  }
}

TEST(Kernel, ReadsInputsThatRequireGradOrAreLazilyNegated) {
  Sample x = make_sample({1, 5, 5, 1, 1, 4, 4});
  const AttentionResult expected = x.run_kernel();
  x.q.requires_grad_();
  x.v = at::_neg_view(-x.v);
  EXPECT_TRUE(is_close(x.run_kernel(), expected, 0));
}

TEST(Kernel, SupportsOffsetsAbove32Bits) {
  // Only the pages that are accessed use memory, or count against a memory limit.
  constexpr int64_t stride = (int64_t{1} << 31) + (1 << 16);
  constexpr size_t bytes = 4 * stride * sizeof(at::BFloat16);
  void* memory = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  for (int64_t row = 0; row < 4; ++row) {
    ASSERT_EQ(
        mprotect(static_cast<at::BFloat16*>(memory) + row * stride, 64, PROT_READ | PROT_WRITE), 0);
  }
  const at::Tensor contiguous = make_sample({1, 4, 4, 1, 1, 8, 8}).q.to(at::kBFloat16);
  const at::Tensor strided =
      at::from_blob(memory, contiguous.sizes(), {0, stride, 0, 1}, at::kBFloat16).copy_(contiguous);
  EXPECT_TRUE(is_close(attention(strided, strided, strided, {}, strided),
                       attention(contiguous, contiguous, contiguous, {}, contiguous), 0));
  munmap(memory, bytes);
}

void expect_rows_match_full_result(const Sample& x, const at::Tensor& rows) {
  const AttentionResult full_result = x.run_kernel();
  const int64_t axis = get_sequence_axis(x.options.layout);
  EXPECT_TRUE(is_close(attention_rows(x.make_problem(), rows, x.q, x.k, x.v, x.dout),
                       {.out = full_result.out.index_select(axis, rows),
                        .lse = full_result.lse.index_select(-1, rows),
                        .dq = full_result.dq.index_select(axis, rows)}));
}

TEST(AttentionRows, MatchTheFullResult) {
  check_property(150, [] {
    const Sample x = generate_sample({.max_seq_len = 250, .max_head_dim = 8});
    // Unsorted, with duplicates and padding.
    at::manual_seed(generate_int(0, 1000));
    const at::Tensor rows = at::randint(x.shape.q_rows + 1, {generate_int(0, 150)}, at::kLong);
    expect_rows_match_full_result(x, rows.masked_select(rows < x.shape.q_rows));
  });
}

TEST(AttentionRows, MatchTheFullResultWhenSparseUnderASlidingWindow) {
  const AttentionOptions options{.mask = {.window = {70, 3}, .documents = {1000, 7}},
                                 .rope = Rope{}};
  expect_rows_match_full_result(make_sample({1, 3000, 3000, 2, 1, 4, 4}, options),
                                at::arange(0, 3000, 333));
}

TEST(AttentionRows, MatchTheFormulaAtAMillionTokens) {
  // All scores are equal, so query i averages the values 0 to i.
  constexpr int64_t seq_len = 1 << 20;
  const at::Tensor ones = at::ones({1, 1, 1, 4}).expand({1, seq_len, 1, 4});
  const at::Tensor v = at::arange(seq_len, at::kFloat).view({1, seq_len, 1, 1});
  const Problem problem({1, seq_len, seq_len, 1, 1, 4, 1}, {.mask = {.causal = true}});
  const at::Tensor rows = at::tensor({seq_len - 1, int64_t{0}, seq_len / 2});
  const AttentionResult result = attention_rows(problem, rows, ones, ones, v);
  EXPECT_TRUE(is_close(result.out.flatten(), rows.to(at::kDouble) / 2));
  EXPECT_TRUE(is_close(result.lse.flatten(), 2 + rows.to(at::kDouble).log1p()));
}

int64_t get_peak_megabytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss / 1024;
}

TEST(LongContext, MemoryIsLinearInTheSequenceLength) {
  // One bit for each pair would take 2 GB. All scores are equal, so a query averages its window.
  constexpr int64_t seq_len = 1 << 17;
  const at::Tensor zeros = at::zeros({1, seq_len, 1, 2}, at::kDouble);
  const at::Tensor positions = at::arange(seq_len, at::kDouble);
  const at::Tensor v = positions.view({1, seq_len, 1, 1});
  const int64_t initial_megabytes = get_peak_megabytes();
  const AttentionResult result =
      attention(zeros, zeros, v, {.mask = {.causal = true, .window = {500, -1}}, .rope = Rope{}},
                at::ones_like(v));
  EXPECT_LT(get_peak_megabytes() - initial_megabytes, 200);
  EXPECT_TRUE(is_close(result.out.flatten(), (positions + (positions - 500).clamp_min(0)) / 2));
  EXPECT_TRUE(
      is_close(result.dv.flatten().slice(0, 500, -500), at::ones({seq_len - 1000}, at::kDouble)));
}

}  // namespace
}  // namespace shardcheck::test
