#include "formulas.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace shardcheck::test {
namespace {

/// Checks RoPE and its backward in `layout`. `x` is [batch, seq_len, heads, head_dim].
void expect_rope_matches_formula(const at::Tensor& x, Layout layout, const Rope& rope,
                                 const at::Tensor& positions) {
  const at::Tensor matrices = compute_rotation_matrices(rope, positions, x.size(3));
  const at::Tensor input = from_bshd(x, layout);
  EXPECT_TRUE(is_close(apply_rope(input, layout, rope, positions),
                       from_bshd(at::matmul(x.to(at::kDouble), matrices.mT()), layout)));
  EXPECT_TRUE(is_close(apply_rope_backward(input, layout, rope, positions),
                       from_bshd(at::matmul(x.to(at::kDouble), matrices), layout)));
}

TEST(Rope, RotatesTheDocumentedChannelPairs) {
  const at::Tensor x = at::tensor({1.0, 0.0, 0.0, 0.0}).view({1, 1, 4});
  const at::Tensor one = at::ones({1, 1, 1}, at::kLong);
  const auto rotate_input = [&](RopePairing pairing) {
    return apply_rope(x, Layout::thd, {.pairing = pairing}, one).flatten();
  };
  EXPECT_TRUE(is_close(rotate_input(RopePairing::half),
                       at::tensor({std::cos(1.0), 0.0, std::sin(1.0), 0.0})));
  EXPECT_TRUE(is_close(rotate_input(RopePairing::interleaved),
                       at::tensor({std::cos(1.0), std::sin(1.0), 0.0, 0.0})));
}

TEST(Rope, EachVariantMatchesItsFormula) {
  using enum RopeScaling;
  const at::Tensor x = make_sample({2, 9, 9, 2, 2, 128}).q;
  std::vector<Rope> variants = {
      {},
      {.rotary_dim = 22},
      {.scaling = linear, .factor = 4},
      {.theta = 1e6, .scaling = yarn, .factor = 4, .original_length = 32768},
      {.scaling = yarn, .factor = 40, .beta_fast = 16, .beta_slow = 2, .attention_factor = 0.9},
      {.theta = 5e5, .scaling = llama3, .factor = 8},
      {.scaling = llama3, .factor = 32, .low_freq_factor = 2, .high_freq_factor = 9},
      {.axes = {16, 56, 56}},
      {.rotary_dim = 40, .axes = {6, 0, 34}}};
  for_each_simd_target([&] {
    for (Rope& rope : variants) {
      const int64_t axes = std::max<int64_t>(std::ssize(rope.axes), 1);
      const at::Tensor positions = at::arange(18 * axes).view({2, 9, axes}) * 7 - 50;
      for (const RopePairing pairing : {RopePairing::half, RopePairing::interleaved}) {
        rope.pairing = pairing;
        SCOPED_TRACE(&rope - variants.data());
        expect_rope_matches_formula(x, Layout::bshd, rope, positions);
      }
    }
  });
}

TEST(Rope, MatchesTheFormulaWithRandomOptions) {
  check_property(200, [] {
    const Sample x = generate_sample({.max_seq_len = 8, .max_head_dim = 40, .require_rope = true});
    const at::Tensor positions = compute_expected_q_positions(x);
    ASSERT_TRUE(x.make_problem().compute_q_positions().equal(positions));
    ASSERT_TRUE(x.make_problem().compute_kv_positions().equal(compute_expected_kv_positions(x)));
    const Layout layout = x.options.layout;
    expect_rope_matches_formula(as_bshd(x.q, layout), layout, *x.options.rope, positions);
  });
}

TEST(Rope, MatchesTheFormulaForLongSequencesAndLargeHeadDims) {
  at::manual_seed(0);
  for (const auto& [seq_len, head_dim] : {std::pair{700, 16}, std::pair{19, 300}}) {
    const at::Tensor x = make_sample({3, seq_len, seq_len, 6, 6, head_dim}).q;
    for (const int64_t batch_size : {1, 3}) {
      const at::Tensor positions = at::randint(-500, 500, {batch_size, seq_len, 1}, at::kLong);
      expect_rope_matches_formula(x, Layout::bshd, {}, positions);
      expect_rope_matches_formula(x, Layout::sbhd, {.pairing = RopePairing::interleaved},
                                  positions);
      expect_rope_matches_formula(x.to(at::kHalf), Layout::bhsd, {}, positions);
    }
  }
}

TEST(Rope, CosAndSinAreAccurateToAFewUlpsAtLargePositions) {
  constexpr int64_t pair_count = 11;
  const at::Tensor magnitudes = at::logspace(0, 15, 2000, 10, at::kDouble).to(at::kLong);
  const at::Tensor positions =
      at::cat({magnitudes, -magnitudes, at::arange(1000)}).view({1, -1, 1});
  const at::Tensor angles = rope_angles({}, positions, 2 * pair_count);
  const at::Tensor expected = at::cat({angles.cos(), angles.sin()}, -1).unsqueeze(2);
  const at::Tensor unit_vectors =
      (at::arange(2 * pair_count) < pair_count).to(at::kDouble).expand_as(expected);
  for_each_simd_target([&] {
    EXPECT_TRUE(is_close(apply_rope(unit_vectors, Layout::bshd, {}, positions), expected,
                         4 * std::numeric_limits<double>::epsilon()));
  });
}

TEST(Rope, PositionsFollowRestartAndAlignment) {
  AttentionOptions options{.layout = Layout::thd,
                           .q = {.lens = {1, 2}},
                           .kv = Lengths{.lens = {3, 2}},
                           .mask = {.align = MaskAlignment::bottom_right},
                           .rope = Rope{.offset = -1}};
  const auto compute_positions = [&] {
    const Problem problem({1, 3, 5, 1, 1, 2, 2}, options);
    return at::cat({problem.compute_q_positions(), problem.compute_kv_positions()}, 1).flatten();
  };
  EXPECT_TRUE(compute_positions().equal(at::tensor({1, -1, 0, -1, 0, 1, -1, 0}, at::kLong)));
  options.rope->restart = false;
  EXPECT_TRUE(compute_positions().equal(at::tensor({1, 2, 3, -1, 0, 1, 2, 3}, at::kLong)));
  options.mask.align = MaskAlignment::top_left;
  EXPECT_TRUE(compute_positions().equal(at::tensor({-1, 2, 3, -1, 0, 1, 2, 3}, at::kLong)));
}

TEST(Rope, QwenImagePositionsAreCenteredWithTextAfterImages) {
  const std::vector<ImageGrid> images = {{1, 5, 4}, {2, 3, 7}};
  const std::vector<std::vector<int64_t>> rows = {{-3, -2, -1, 0, 1}, {-2, -1, 0}};
  const std::vector<std::vector<int64_t>> columns = {{-2, -1, 0, 1}, {-4, -3, -2, -1, 0, 1, 2}};
  std::vector<int64_t> expected = {3, 3, 3, 4, 4, 4};
  for (const auto& [image, frame] : {std::pair{0, 0}, {1, 1}, {1, 2}}) {
    for (const int64_t row : rows[image]) {
      for (const int64_t column : columns[image]) {
        expected.insert(expected.end(), {frame, row, column});
      }
    }
  }
  EXPECT_TRUE(qwen_image_positions(2, images).equal(at::tensor(expected).view({-1, 3})));
}

}  // namespace
}  // namespace shardcheck::test
