#include "formulas.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <limits>
#include <vector>

namespace shardcheck::test {
namespace {

/// The padded counterpart of a packed Q, or of a packed K and V.
struct PaddedFormat {
  Layout layout;
  Lengths lengths;
  int64_t seq_len;

  Lengths get_padded_lengths() const {
    return {.lens = lengths.lens,
            .cu_seqlens = lengths.cu_seqlens,
            .max_seqlen = seq_len,
            .padding = lengths.padding};
  }

  at::Tensor unpack_tokens(const at::Tensor& packed) const {
    Lengths bounded_lengths = lengths;
    bounded_lengths.max_seqlen = seq_len;
    return unpack(packed, layout, bounded_lengths);
  }
};

TEST(Layouts, PackedAndPaddedResultsAreBitwiseEqual) {
  check_property(300, [] {
    Sample packed = generate_sample({.max_seq_len = 70, .max_head_dim = 8, .layout = Layout::thd});
    // These are indexed along the sequence axis, which differs between packed and padded tensors.
    AttentionOptions& options = packed.options;
    options.key_mask = options.attn_mask = options.bias = at::Tensor();
    options.q_positions = options.kv_positions = at::Tensor();
    if (options.rope) {
      options.rope->restart = true;
    }
    const auto layout = static_cast<Layout>(generate_int(0, 2));
    const PaddedFormat q{layout, options.q, 70};
    const PaddedFormat kv{layout, options.kv.value_or(options.q), generate_int(70, 72)};
    AttentionOptions padded = options;
    padded.layout = layout;
    padded.q = q.get_padded_lengths();
    padded.kv = kv.get_padded_lengths();

    const AttentionResult expected = packed.run_kernel();
    const at::Tensor lse = q.unpack_tokens(expected.lse.t().unsqueeze(2));
    EXPECT_TRUE(
        is_close(attention(q.unpack_tokens(packed.q), kv.unpack_tokens(packed.k),
                           kv.unpack_tokens(packed.v), padded, q.unpack_tokens(packed.dout)),
                 {q.unpack_tokens(expected.out), as_bshd(lse, layout).squeeze(3).transpose(1, 2),
                  q.unpack_tokens(expected.dq), kv.unpack_tokens(expected.dk),
                  kv.unpack_tokens(expected.dv), expected.dbias, expected.dsinks},
                 0));
  });
}

TEST(Layouts, PackAndUnpackCopyValidTokensAndZeroPadding) {
  check_property(200, [] {
    const Sample x = generate_sample({.max_seq_len = 6, .max_head_dim = 5, .layout = Layout::thd});
    const PaddedFormat format{static_cast<Layout>(generate_int(0, 2)), x.options.q,
                              generate_int(6, 7)};
    const int64_t sequence_count = std::ssize(x.make_problem().get_q_layout().spans);
    const at::Tensor packed = at::zeros_like(x.q);
    const at::Tensor padded =
        x.q.new_zeros({sequence_count, format.seq_len, x.q.size(1), x.q.size(2)});
    const at::Tensor nan_padded = at::full_like(padded, std::numeric_limits<double>::quiet_NaN());
    int64_t end = 0;
    for (int64_t token = 0; token < x.shape.q_rows; ++token) {
      if (const std::optional<TokenLocation> location = find_query(x, 0, token)) {
        const int64_t first =
            format.lengths.padding == PaddingSide::left ? format.seq_len - location->length : 0;
        packed[token] = x.q[token];
        padded[location->sequence][first + location->token] = x.q[token];
        nan_padded[location->sequence][first + location->token] = x.q[token];
        end = token + 1;
      }
    }
    end = format.lengths.cu_seqlens_padded.empty() ? end : format.lengths.cu_seqlens_padded.back();
    EXPECT_TRUE(is_close(format.unpack_tokens(x.q), from_bshd(padded, format.layout), 0));
    const at::Tensor input = from_bshd(nan_padded, format.layout).contiguous();
    EXPECT_TRUE(is_close(pack(input, format.layout, format.lengths), packed.slice(0, 0, end), 0));
  });
}

TEST(Layouts, PackAndUnpackRoundTripLargeIntegerTensors) {
  const at::Tensor x = at::arange(1500 * 4 * 64).view({1500, 4, 64});
  const Lengths lengths{.lens = {700, 0, 1, 799}};
  for (const Layout layout : {Layout::bshd, Layout::sbhd, Layout::bhsd}) {
    EXPECT_EQ(unpack(x, layout, lengths).sizes().vec(), make_shape(layout, 4, 799, 4, 64));
    EXPECT_TRUE(pack(unpack(x, layout, lengths), layout, lengths).equal(x));
  }
}

TEST(Layouts, PackAndUnpackAcceptEmptyBatches) {
  const Lengths no_sequences{.cu_seqlens = {0}};
  EXPECT_EQ(unpack(at::ones({3, 1, 2}), Layout::bshd, no_sequences).sizes().vec(),
            make_shape(Layout::bshd, 0, 0, 1, 2));
  EXPECT_EQ(pack(at::ones({0, 3, 1, 2}), Layout::bshd, no_sequences).size(0), 0);
  const Lengths empty_sequences{.lens = {0, 0}, .max_seqlen = 3};
  EXPECT_TRUE(
      unpack(at::ones({0, 1, 2}), Layout::bshd, empty_sequences).equal(at::zeros({2, 3, 1, 2})));
}

TEST(Layouts, PackAndUnpackAreDifferentiable) {
  const Lengths lengths{.lens = {1, 2}};
  const at::Tensor x = at::ones({2, 2, 1, 1}).requires_grad_();
  unpack(3 * pack(x, Layout::bshd, lengths), Layout::bhsd, lengths).sum().backward();
  EXPECT_TRUE(is_close(x.grad().flatten(), at::tensor({3.F, 0.F, 3.F, 3.F}), 0));
}

}  // namespace
}  // namespace shardcheck::test
