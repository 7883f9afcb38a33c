#include "formulas.h"

#include <shardcheck/reference/dense_mask.h>

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <limits>
#include <string>

namespace shardcheck::test {
namespace {

/// Formats the mask as one group of characters per query, with # for each key that it attends to.
std::string format_mask(int64_t query_count, int64_t key_count, const AttentionOptions& options) {
  const at::Tensor mask = boolean_mask({{1, query_count, key_count}, options});
  std::string text;
  for (int64_t n = 0; n < mask.numel(); ++n) {
    text += n > 0 && n % key_count == 0 ? " " : "";
    text += mask.const_data_ptr<bool>()[n] ? '#' : '.';
  }
  return text;
}

void expect_masks_match_formula(const Sample& x) {
  const at::Tensor expected = compute_expected_bias(x);
  EXPECT_TRUE(is_close(additive_mask(x.make_problem()).expand_as(expected), expected, 1e-15));
  EXPECT_TRUE(boolean_mask(x.make_problem()).expand_as(expected).equal(expected != masked_score));
}

TEST(Masks, MatchTheDocumentedPatterns) {
  using enum MaskAlignment;
  EXPECT_EQ(format_mask(2, 4, {.mask = {.causal = true, .align = top_left}}), "#... ##..");
  EXPECT_EQ(format_mask(2, 4, {.mask = {.causal = true, .align = bottom_right}}), "###. ####");
  EXPECT_EQ(format_mask(3, 2, {.mask = {.causal = true, .align = bottom_right}}), ".. #. ##");
  EXPECT_EQ(format_mask(4, 4, {.mask = {.window = {1, 0}}}), "#... ##.. .##. ..##");
  EXPECT_EQ(format_mask(4, 4, {.mask = {.window = {0, 2}}}), "###. .### ..## ...#");
  EXPECT_EQ(format_mask(4, 4, {.mask = {.causal = true, .chunk = 3}}), "#... ##.. ###. ...#");
  EXPECT_EQ(format_mask(4, 4, {.mask = {.causal = true, .prefix = 2}}), "##.. ##.. ###. ####");
  EXPECT_EQ(format_mask(4, 4, {.mask = {.documents = {1, 0, 2}}}), "#... .##. .##. ...#");
  EXPECT_EQ(format_mask(2, 4, {.mask = {.hidden_keys = {2, 0, 9}}}), ".#.# .#.#");
  EXPECT_EQ(format_mask(3, 3, {.q = {.lens = {2}, .padding = PaddingSide::left}}), "... .## .##");
  const Lengths with_gaps{.lens = {1, 2}, .cu_seqlens_padded = {0, 2, 4}};
  EXPECT_EQ(format_mask(4, 4, {.layout = Layout::thd, .q = with_gaps}), "#... .... ..## ..##");
}

TEST(Masks, MatchTheFormulaAtEverySmallShape) {
  constexpr int64_t max_int64 = std::numeric_limits<int64_t>::max();
  std::vector<Mask> masks = {{}, {.causal = true}, {.window = {max_int64, max_int64}}};
  for (const int64_t n : {0, 1, 2, 3}) {
    masks.insert(masks.end(), {{.window = {n, -1}},
                               {.window = {-1, n}},
                               {.window = {n, 3 - n}},
                               {.chunk = n + 1},
                               {.causal = true, .prefix = n + 1},
                               {.documents = {n, 2}},
                               {.hidden_keys = {n}}});
  }
  for (Mask& mask : masks) {
    for (const MaskAlignment align : {MaskAlignment::top_left, MaskAlignment::bottom_right}) {
      mask.align = align;
      for (int64_t n = 0; n < 36 && !HasFailure(); ++n) {
        SCOPED_TRACE(testing::Message() << "mask " << &mask - masks.data() << ", shape " << n);
        expect_masks_match_formula({{1, 1 + n / 6, 1 + n % 6}, {.mask = mask}});
      }
    }
  }
}

TEST(Masks, MatchTheFormulaWithRandomOptions) {
  check_property(400, [] {
    expect_masks_match_formula(generate_sample({.max_seq_len = 16, .max_head_dim = 2}));
  });
}

/// Generates a rank's token indices: runs of nearby indices, with -1 for shard padding.
at::Tensor generate_shard_index(int64_t seq_len) {
  std::vector<int64_t> index;
  for (int64_t run = generate_int(0, 4); run > 0; --run) {
    const int64_t first = generate_int(-1, seq_len - 1);
    const int64_t last = generate_int(first, seq_len - 1);
    for (int64_t token = first; token <= last; token += generate_int(1, 2)) {
      index.push_back(token);
    }
  }
  return at::tensor(index, at::kLong);
}

TEST(Masks, ShardMaskEqualsASliceOfTheGlobalMask) {
  check_property(200, [] {
    const Sample x = generate_sample({.max_seq_len = 16, .max_head_dim = 2});
    const at::Tensor rows = generate_shard_index(x.shape.q_rows);
    const at::Tensor columns = generate_shard_index(x.shape.kv_rows);
    // A masked row and column at index 0 represent shard padding.
    const at::Tensor expected =
        at::constant_pad_nd(compute_expected_bias(x), {1, 0, 1, 0}, masked_score)
            .index_select(2, rows + 1)
            .index_select(3, columns + 1);
    const Problem problem = x.make_problem();
    EXPECT_TRUE(
        boolean_mask(problem, rows, columns).expand_as(expected).equal(expected != masked_score));
    EXPECT_TRUE(is_close(additive_mask(problem, rows, columns).expand_as(expected), expected));
  });
}

}  // namespace
}  // namespace shardcheck::test
