#include "samples.h"

#include <shardcheck/reference/dense_mask.h>

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <functional>
#include <limits>
#include <stdexcept>
#include <string>

namespace shardcheck::test {
namespace {

constexpr double nan = std::numeric_limits<double>::quiet_NaN();
constexpr AttentionShape padded_shape{2, 5, 5, 4, 2, 8, 8};
constexpr AttentionShape packed_shape{1, 5, 5, 4, 2, 8, 8};

void expect_error(const std::function<void()>& function, const std::string& message) {
  EXPECT_THAT(function, testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(message)));
}

void expect_error(const AttentionOptions& options, const std::string& message,
                  const AttentionShape& shape = padded_shape) {
  expect_error([&] { const Problem problem(shape, options); }, message);
}

void expect_packed_error(const Lengths& lengths, const std::string& message) {
  expect_error({.layout = Layout::thd, .q = lengths}, message, packed_shape);
}

TEST(InvalidInput, InvalidLengthsThrow) {
  expect_packed_error({.cu_seqlens = {0, 3, 2}},
                      "q.cu_seqlens must be nondecreasing, got [0, 3, 2]");
  expect_packed_error({.cu_seqlens = {1, 3}}, "q.cu_seqlens must start at 0, got [1, 3]");
  expect_packed_error({.cu_seqlens = {0, 3, 6}},
                      "q.cu_seqlens must total at most the tensor's 5 tokens, got [0, 3, 6]");
  expect_packed_error({.lens = {2, -1}}, "q.lens must describe lengths in [0, 5], got [2, -1]");
  expect_packed_error({.lens = {2}, .cu_seqlens = {0, 2}}, "must be empty if q.cu_seqlens is set");
  expect_packed_error({.lens = {2, 3}, .max_seqlen = 2},
                      "q.max_seqlen must be >= 3, the length of sequence 1, got 2");
  expect_packed_error({.cu_seqlens_padded = {0, 5}}, "must be empty without lens or cu_seqlens");
  expect_packed_error(
      {.lens = {2, 2}, .cu_seqlens_padded = {0, 1, 5}},
      "q.cu_seqlens_padded must allocate at least 2 tokens to sequence 0, got [0, 1, 5]");
  expect_packed_error({.lens = {2, 2}, .cu_seqlens_padded = {0, 5}}, "one more entry");
  expect_packed_error({.lens = {2}, .cu_seqlens_padded = {0, 6}}, "within the tensor's 5 tokens");
  expect_error({.q = {.lens = {5}}}, "q.lens must describe 2 sequences, the batch size, got [5]");
  expect_error({.kv = Lengths{.lens = {5, 6}}},
               "kv.lens must describe lengths in [0, 5], got [5, 6]");
  expect_error({.q = {.lens = {1, 1}, .cu_seqlens_padded = {0, 1, 2}}}, "unless layout is thd");
  expect_error({.layout = Layout::thd, .q = {.lens = {2, 3}}, .kv = Lengths{}},
               "kv must have the 2 sequences of q, got 1", packed_shape);
}

TEST(InvalidInput, InvalidShapesThrow) {
  expect_error({}, "kv_heads must divide heads = 4, got 3", {1, 5, 5, 4, 3, 8, 8});
  expect_error({}, "kv_heads must be >= 1, got 0", {1, 5, 5, 4, 0, 8, 8});
  expect_error({}, "head_dim must be >= 1, got 0", {1, 5, 5, 4, 4, 0, 8});
  expect_error({}, "q must have batch >= 0 and seq_len >= 0, got 1 and -5", {1, -5, 5});
  expect_error({.layout = Layout::thd}, "q must have batch size 1 for thd, got 2");
}

TEST(InvalidInput, InvalidTensorsThrow) {
  const Sample x = make_sample(padded_shape);
  expect_error([&] { attention(x.q[0], x.k, x.v); },
               "q must have 4 axes for its layout, got shape [5, 4, 8]");
  expect_error([&] { attention(x.q, {}, x.v); }, "k must be a tensor, got an undefined tensor");
  expect_error([&] { attention(x.q, x.k, x.v.to(at::kInt)); },
               "v must have a floating-point dtype, got Int");
  expect_error([&] { attention(x.q, x.k.narrow(3, 0, 4), x.v); },
               "k must have the batch size and head_dim of q [2, 5, 4, 8], got shape [2, 5, 2, 4]");
  expect_error(
      [&] { attention(x.q, x.k, x.v.narrow(1, 0, 4)); },
      "v must have the shape of k [2, 5, 2, 8] except for head_dim, got shape [2, 4, 2, 8]");
  expect_error([&] { attention(x.q, x.k, x.v, {}, x.v); },
               "dout must have shape [2, 5, 4, 8], got [2, 5, 2, 8]");
  expect_error([&] { attention_definition(x.make_problem(), x.k, x.k, x.v); }, "q must have shape");
  expect_error([&] { attention(x.q.to_sparse(), x.k, x.v); }, "a dense tensor, got layout Sparse");
  expect_error([&] { attention(x.q.to(at::kMeta), x.k, x.v); },
               "must have data, got a meta tensor");
}

TEST(InvalidInput, InvalidMasksThrow) {
  expect_error({.mask = {.window = {-2, 0}}},
               "mask.window must have entries >= 0, or -1 for unlimited, got [-2, 0]");
  expect_error({.mask = {.chunk = -1}}, "mask.chunk must be in [0, 2^53], got -1");
  expect_error({.mask = {.prefix = 2}}, "mask.prefix must be 0 without mask.causal, got 2");
  expect_error({.mask = {.documents = {2, -1}}},
               "mask.documents must have lengths >= 0 with a sum <= 2^53, got [2, -1]");
  expect_error({.mask = {.hidden_keys = {-1}}},
               "mask.hidden_keys must have indices >= 0, got [-1]");
  expect_error({.key_mask = at::ones({2, 4}, at::kBool)},
               "key_mask must have shape [batch or 1, kv_rows] = [2, 5], got [2, 4]");
  expect_error({.attn_mask = at::ones({5, 5})},
               "attn_mask must have dtype bool (pass an additive mask as bias), got Float");
  expect_error({.attn_mask = at::ones({2, 5, 5}, at::kBool)},
               "attn_mask must broadcast to [batch, heads, q_rows, kv_rows] = [2, 4, 5, 5], "
               "got shape [2, 5, 5]");
}

TEST(InvalidInput, MissingAlignmentWithUnequalLengthsThrows) {
  const Lengths kv{.lens = {5, 3}};
  const std::string message = "since sequence 1 has 5 queries and 3 keys";
  for (const Mask& mask :
       {Mask{.causal = true}, Mask{.window = {1, -1}}, Mask{.chunk = 2}, Mask{.documents = {2}}}) {
    expect_error({.kv = kv, .mask = mask}, message);
  }
  expect_error({.kv = kv, .rope = Rope{}}, message);
}

TEST(InvalidInput, InvalidScoreOptionsThrow) {
  expect_error({.scale = nan}, "scale must be finite, got nan");
  expect_error({.softcap = 0}, "softcap must be positive and finite, got 0");
  expect_error({.bias = at::ones({1, 1, 1, 5, 5})},
               "bias must broadcast to [batch, heads, q_rows, kv_rows] = [2, 4, 5, 5], "
               "got shape [1, 1, 1, 5, 5]");
  expect_error({.bias = at::ones({5}, at::kBool)}, "bias must have dtype floating-point, got Bool");
  expect_error(
      {.alibi_slopes = at::ones({2})},
      "alibi_slopes must have shape [heads] = [4] or [sequences, heads] = [2, 4], got [2]");
  expect_error({.sinks = at::ones({2})}, "sinks must have shape [heads] = [4], got [2]");
}

TEST(InvalidInput, InvalidRopeOptionsThrow) {
  using enum RopeScaling;
  expect_error({.rope = Rope{.theta = 0}}, "rope.theta must be positive and finite, got 0");
  expect_error({.rope = Rope{.rotary_dim = 3}},
               "rope.rotary_dim must be even and in [0, head_dim = 8], got 3");
  expect_error({.rope = Rope{.rotary_dim = 10}}, "in [0, head_dim = 8], got 10");
  expect_error({.rope = Rope{}}, "head_dim must be even for RoPE without rope.rotary_dim, got 7",
               {1, 5, 5, 1, 1, 7, 7});
  expect_error({.rope = Rope{.axes = {2, 4}}},
               "rope.axes must be even sizes that sum to the 8 rotated channels, got [2, 4]");
  expect_error({.rope = Rope{.factor = 2}}, "rope.factor must be 1 without rope.scaling, got 2");
  expect_error({.rope = Rope{.scaling = yarn, .beta_fast = 0.5}},
               "rope.beta_fast must be >= rope.beta_slow = 1, got 0.5");
  expect_error({.rope = Rope{.scaling = llama3, .high_freq_factor = 1}},
               "rope.high_freq_factor must be > rope.low_freq_factor = 1, got 1");
  const at::Tensor positions = at::zeros({1, 5, 1}, at::kLong);
  expect_error({.q_positions = positions}, "q_positions must be undefined without rope");
  expect_error(
      {.rope = Rope{.axes = {4, 4}}, .kv_positions = positions},
      "kv_positions must have shape [batch or 1, seq_len, axes] = [2, 5, 2], got [1, 5, 1]");
  const at::Tensor x = at::ones({5, 1, 8});
  expect_error([&] { apply_rope(x, Layout::thd, {}, positions.to(at::kFloat)); },
               "positions must have dtype int64, got Float");
  expect_error([&] { qwen_image_positions(1, {{1, 0, 2}}); },
               "images must have sizes >= 1, got [[1, 0, 2]]");
  expect_error([] { compute_rope_frequencies({}, -2); }, "head_dim must be >= 1, got -2");
}

TEST(InvalidInput, InvalidIndicesAndPackingThrow) {
  const Sample x = make_sample(padded_shape);
  const at::Tensor rows = at::tensor({0, 5}, at::kLong);
  expect_error([&] { attention_rows(x.make_problem(), rows, x.q, x.k, x.v); },
               "rows[1] must be in [0, 4], got 5");
  expect_error([&] { boolean_mask(x.make_problem(), {}, rows); },
               "kv_index[1] must be in [-1, 4], got 5");
  expect_error([&] { additive_mask(x.make_problem(), rows.to(at::kInt)); },
               "q_index must be 1-D int64");
  expect_error([&] { pack(x.q, Layout::thd, {}); }, "layout must be a padded layout");
  expect_error([&] { pack({}, Layout::bshd, {}); }, "x must be a tensor, got an undefined tensor");
  expect_error([&] { pack(x.q, Layout::bshd, {.lens = {6, 1}}); },
               "lengths.lens must describe lengths in [0, 5], got [6, 1]");
  expect_error([&] { unpack(x.q[0], Layout::bshd, {.lens = {3, 3}}); },
               "must total at most the tensor's 5 tokens, got [3, 3]");
}

}  // namespace
}  // namespace shardcheck::test
