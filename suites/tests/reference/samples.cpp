#include "samples.h"

#include "cpu/simd/targets.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <hwy/targets.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>

namespace shardcheck::test {
namespace {

// NOLINTNEXTLINE(bugprone-random-generator-seed): check_property seeds it for each sample.
std::mt19937_64 sample_generator;

/// Returns true with probability 1 / n.
bool generate_one_in(int64_t n) {
  return generate_int(1, n) == n;
}

std::vector<int64_t> generate_ints(int64_t count, int64_t low, int64_t high) {
  std::vector<int64_t> values(count);
  std::ranges::generate(values, [&] { return generate_int(low, high); });
  return values;
}

std::vector<int64_t> compute_cu_seqlens(const std::vector<int64_t>& lens) {
  std::vector<int64_t> cu_seqlens(lens.size() + 1);
  std::partial_sum(lens.begin(), lens.end(), cu_seqlens.begin() + 1);
  return cu_seqlens;
}

/// Also sets `seq_len` to the size that the lengths require, or one more.
Lengths generate_lengths(Layout layout, int64_t sequence_count, int64_t max_seq_len,
                         int64_t& seq_len) {
  std::vector<int64_t> lens = generate_ints(sequence_count, 1, max_seq_len);
  if (generate_one_in(6)) {
    lens[generate_int(0, sequence_count - 1)] = 0;
  }
  Lengths lengths =
      generate_one_in(2) ? Lengths{.lens = lens} : Lengths{.cu_seqlens = compute_cu_seqlens(lens)};
  lengths.padding = generate_one_in(2) ? PaddingSide::left : PaddingSide::right;
  seq_len = layout == Layout::thd ? compute_cu_seqlens(lens).back() : std::ranges::max(lens);
  if (layout == Layout::thd && generate_one_in(2)) {
    std::ranges::for_each(lens, [](int64_t& length) { length += generate_int(0, 3); });
    lengths.cu_seqlens_padded = compute_cu_seqlens(lens);
    seq_len = lengths.cu_seqlens_padded.back();
  }
  seq_len += generate_int(0, 1);
  return lengths;
}

Mask generate_mask(int64_t max_seq_len) {
  Mask mask{.causal = generate_one_in(2),
            .align = generate_one_in(2) ? MaskAlignment::bottom_right : MaskAlignment::top_left};
  for (int64_t& side : mask.window) {
    side = generate_one_in(4) ? generate_int(0, max_seq_len) : -1;
  }
  mask.chunk = generate_one_in(5) ? generate_int(1, max_seq_len) : 0;
  mask.prefix = mask.causal && generate_one_in(3) ? generate_int(1, max_seq_len) : 0;
  mask.documents = generate_ints(generate_one_in(5) ? 3 : 0, 0, max_seq_len / 2);
  mask.hidden_keys = generate_ints(generate_one_in(4) ? 4 : 0, 0, max_seq_len);
  return mask;
}

Rope generate_rope(int64_t head_dim) {
  Rope rope{
      .pairing = generate_one_in(2) ? RopePairing::interleaved : RopePairing::half,
      .theta = generate_one_in(2) ? 100.0 : 10000.0,
      .offset = generate_int(-20, 20),
      .rotary_dim = head_dim % 2 == 1 || generate_one_in(2) ? 2 * generate_int(1, head_dim / 2) : 0,
      .restart = !generate_one_in(3),
      .scaling = static_cast<RopeScaling>(generate_int(0, 3)),
      .original_length = generate_int(16, 256)};
  rope.factor = rope.scaling == RopeScaling::none ? 1 : static_cast<double>(generate_int(2, 8));
  const int64_t pair_count = (rope.rotary_dim > 0 ? rope.rotary_dim : head_dim) / 2;
  if (pair_count > 1 && generate_one_in(3)) {
    const int64_t first = generate_int(1, pair_count - 1);
    rope.axes = {2 * first, 2 * (pair_count - first)};
  }
  return rope;
}

std::vector<int64_t> generate_broadcast_shape(const AttentionShape& shape) {
  std::vector<int64_t> sizes = {shape.batch, shape.heads, shape.q_rows, shape.kv_rows};
  std::ranges::for_each(sizes, [](int64_t& size) { size = generate_one_in(3) ? 1 : size; });
  sizes.erase(sizes.begin(), sizes.begin() + (generate_one_in(3) ? generate_int(1, 3) : 0));
  return sizes;
}

void generate_tensor_options(const AttentionShape& shape, int64_t sequence_count,
                             AttentionOptions& options) {
  const at::Generator generator = at::detail::createCPUGenerator(generate_int(0, 1000));
  const auto make_normal = [&](at::IntArrayRef sizes) {
    return at::randn(sizes, generator, at::kDouble);
  };
  const auto generate_batch_size = [&] { return generate_one_in(2) ? 1 : shape.batch; };
  if (generate_one_in(5)) {
    options.key_mask = make_normal({generate_batch_size(), shape.kv_rows}) < 0.7;
  }
  if (generate_one_in(5)) {
    options.attn_mask = make_normal(generate_broadcast_shape(shape)) < 0.7;
  }
  if (generate_one_in(3)) {
    const at::Tensor bias = make_normal(generate_broadcast_shape(shape));
    options.bias = bias.masked_fill(bias > 1.5, -std::numeric_limits<double>::infinity());
  }
  if (generate_one_in(5)) {
    const at::Tensor slopes = generate_one_in(2) ? make_normal({sequence_count, shape.heads})
                                                 : make_normal({shape.heads});
    options.alibi_slopes = slopes.abs() / 8;
  }
  if (generate_one_in(3)) {
    options.sinks = make_normal({shape.heads});
  }
  if (options.rope && generate_one_in(2)) {
    const int64_t axes = std::max<int64_t>(std::ssize(options.rope->axes), 1);
    options.q_positions =
        (make_normal({generate_batch_size(), shape.q_rows, axes}) * 20).to(at::kLong);
    options.kv_positions =
        (make_normal({generate_batch_size(), shape.kv_rows, axes}) * 20).to(at::kLong);
  }
}

void randomize_storage(at::Tensor& x) {
  if (!x.defined()) {
    return;
  }
  x = x.to(std::array{at::kDouble, at::kFloat, at::kBFloat16, at::kHalf}[generate_int(0, 3)]);
  if (generate_one_in(4)) {
    x = x.transpose(0, -1).contiguous().transpose(0, -1);
  } else if (generate_one_in(4)) {
    x = at::cat({x, x, x}, -1).narrow(-1, x.size(-1), x.size(-1));
  }
}

}  // namespace

std::vector<at::Tensor*> Sample::list_differentiable_inputs() {
  std::vector<at::Tensor*> inputs = {&q, &k, &v, &options.bias, &options.sinks};
  std::erase_if(inputs, [](const at::Tensor* x) { return !x->defined(); });
  return inputs;
}

Sample make_sample(const AttentionShape& shape, const AttentionOptions& options, uint64_t seed) {
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  const auto make_normal = [&](int64_t seq_len, int64_t heads, int64_t size) {
    return at::randn(make_shape(options.layout, shape.batch, seq_len, heads, size), generator,
                     at::kDouble);
  };
  return {shape,
          options,
          make_normal(shape.q_rows, shape.heads, shape.head_dim),
          make_normal(shape.kv_rows, shape.kv_heads, shape.head_dim),
          make_normal(shape.kv_rows, shape.kv_heads, shape.v_head_dim),
          make_normal(shape.q_rows, shape.heads, shape.v_head_dim)};
}

Sample generate_sample(const SampleLimits& limits) {
  const Layout layout = limits.layout.value_or(static_cast<Layout>(generate_int(0, 3)));
  AttentionOptions options{.layout = layout};
  const int64_t sequence_count = generate_int(1, 3);
  AttentionShape shape{.batch = layout == Layout::thd ? 1 : sequence_count,
                       .kv_heads = generate_int(1, 2),
                       .head_dim = generate_int(limits.require_rope ? 2 : 1, limits.max_head_dim)};
  shape.heads = shape.kv_heads * generate_int(1, 3);
  shape.v_head_dim = generate_one_in(2) ? generate_int(1, limits.max_head_dim) : shape.head_dim;
  options.q = generate_lengths(layout, sequence_count, limits.max_seq_len, shape.q_rows);
  shape.kv_rows = shape.q_rows;
  if (generate_one_in(2)) {
    options.kv = generate_lengths(layout, sequence_count, limits.max_seq_len, shape.kv_rows);
  }
  options.mask = generate_mask(limits.max_seq_len);
  options.scale = generate_one_in(3) ? std::optional(0.1 * generate_int(-3, 6)) : std::nullopt;
  options.softcap = generate_one_in(4) ? std::optional(0.75 * generate_int(1, 8)) : std::nullopt;
  if (limits.require_rope || (shape.head_dim > 1 && generate_one_in(3))) {
    options.rope = generate_rope(shape.head_dim);
  }
  generate_tensor_options(shape, sequence_count, options);

  Sample x = make_sample(shape, options, generate_int(0, 1000));
  if (limits.vary_storage) {
    for (at::Tensor* tensor :
         {&x.q, &x.k, &x.v, &x.dout, &x.options.bias, &x.options.alibi_slopes, &x.options.sinks}) {
      randomize_storage(*tensor);
    }
  }
  return x;
}

int64_t generate_int(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(sample_generator() % (high - low + 1));
}

void check_property(int count, const std::function<void()>& property) {
  for (int seed = 0; seed < count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    sample_generator.seed(seed);
    property();
  }
}

testing::AssertionResult is_close(const at::Tensor& actual, const at::Tensor& expected,
                                  double tolerance) {
  if (actual.defined() != expected.defined()) {
    return testing::AssertionFailure() << "only one tensor is defined";
  }
  if (actual.defined() &&
      (actual.sizes() != expected.sizes() || actual.dtype() != expected.dtype())) {
    return testing::AssertionFailure() << "expected " << expected.toString() << expected.sizes()
                                       << ", got " << actual.toString() << actual.sizes();
  }
  if (!actual.defined() || actual.numel() == 0) {
    return testing::AssertionSuccess();
  }
  const auto magnitude = expected.nan_to_num(0, 0, 0).abs().max().item<double>();
  const auto error =
      (actual - expected).abs().masked_fill(actual == expected, 0).max().item<double>();
  if (error <= tolerance * std::max(magnitude, 1.0)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "max error " << error << " in shape " << actual.sizes();
}

testing::AssertionResult is_close(const AttentionResult& actual, const AttentionResult& expected,
                                  double tolerance) {
  using R = AttentionResult;
  for (const auto& [name, field] : {std::pair{"out", &R::out},
                                    {"lse", &R::lse},
                                    {"dq", &R::dq},
                                    {"dk", &R::dk},
                                    {"dv", &R::dv},
                                    {"dbias", &R::dbias},
                                    {"dsinks", &R::dsinks}}) {
    if (auto comparison = is_close(actual.*field, expected.*field, tolerance); !comparison) {
      return comparison << " for " << name;
    }
  }
  return testing::AssertionSuccess();
}

void for_each_simd_target(const std::function<void()>& test) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().Update(target);
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace shardcheck::test
