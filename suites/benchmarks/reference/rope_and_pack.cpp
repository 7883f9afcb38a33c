// Compares RoPE, pack and unpack with plain PyTorch in fp64.

#include "interleaved_timer.h"

#include <shardcheck/reference/layout.h>
#include <shardcheck/reference/rope.h>

#include <ATen/ATen.h>

#include <format>

namespace shardcheck::benchmarks {
namespace {

using TimedCall = std::function<at::Tensor()>;

/// Times `run_reference` against `run_baseline`, which needs a table or an index. The baseline is
/// timed both with `make_table` included, as in the reference, and with a cached table.
void compare_with_table(benchmark::State& state, const TimedCall& run_reference,
                        const TimedCall& make_table,
                        const std::function<at::Tensor(const at::Tensor&)>& run_baseline) {
  const at::Tensor table = make_table();
  const std::vector<double> times = time_interleaved(
      state, {run_reference, [&] { run_baseline(make_table()); }, [&] { run_baseline(table); }});
  // The frequencies may differ in the last bit, and the position multiplies that error.
  if (!at::allclose(run_reference(), run_baseline(table), 0, 1e-10)) {
    state.SkipWithError("the reference and PyTorch outputs differ");
  }
  state.counters["x_plain"] = times[1] / times[0];
  state.counters["x_kept_table"] = times[2] / times[0];
}

struct BatchShape {
  int64_t batch = 0;
  int64_t seq_len = 0;
  int64_t heads = 0;
  int64_t head_dim = 0;

  at::Tensor generate_normal() const {
    return at::randn({batch, seq_len, heads, head_dim}, at::kDouble);
  }
};

/// Returns the RoPE angles, [1, seq_len, 1, head_dim / 2].
at::Tensor compute_angles(const at::Tensor& positions, int64_t head_dim) {
  return positions.unsqueeze(2) *
         at::pow(10000, at::arange(0, head_dim, 2, at::kDouble) / -head_dim);
}

/// Times the common formulation: x cos + rotate_half(x) sin.
void time_rope_half(benchmark::State& state, const BatchShape& shape) {
  const at::Tensor x = shape.generate_normal();
  const at::Tensor positions = at::arange(shape.seq_len).view({1, -1, 1});
  compare_with_table(
      state, [&] { return apply_rope(x, Layout::bshd, {}, positions); },
      [&] {
        const at::Tensor angles = compute_angles(positions, shape.head_dim);
        return at::stack({angles.cos(), angles.sin()}).repeat({1, 1, 1, 1, 2});
      },
      [&](const at::Tensor& cos_and_sin) {
        const std::vector<at::Tensor> halves = x.chunk(2, -1);
        return x * cos_and_sin[0] + at::cat({-halves[1], halves[0]}, -1) * cos_and_sin[1];
      });
}

/// Times interleaved pairs, which take one complex product in PyTorch.
void time_rope_interleaved(benchmark::State& state, const BatchShape& shape) {
  const at::Tensor x = shape.generate_normal();
  const at::Tensor positions = at::arange(shape.seq_len).view({1, -1, 1});
  compare_with_table(
      state,
      [&] { return apply_rope(x, Layout::bshd, {.pairing = RopePairing::interleaved}, positions); },
      [&] {
        const at::Tensor angles = compute_angles(positions, shape.head_dim);
        return at::complex(angles.cos(), angles.sin());
      },
      [&](const at::Tensor& rotations) {
        const at::Tensor pairs = at::view_as_complex(x.unflatten(-1, {-1, 2}));
        return at::view_as_real(pairs * rotations).flatten(-2);
      });
}

/// A padded batch with sequence lengths in [seq_len / 2, seq_len].
struct RaggedBatch {
  explicit RaggedBatch(const BatchShape& shape)
      : padded(shape.generate_normal()),
        lens(at::randint(shape.seq_len / 2, shape.seq_len + 1, {shape.batch})),
        lengths{
            .lens = {lens.const_data_ptr<int64_t>(), lens.const_data_ptr<int64_t>() + lens.numel()},
            .max_seqlen = shape.seq_len} {}

  /// Returns the indices of the non-padding tokens in the flattened batch.
  at::Tensor compute_token_indices() const {
    return (at::arange(padded.size(1)) < lens.unsqueeze(1)).flatten().nonzero().flatten();
  }

  at::Tensor padded;
  at::Tensor lens;
  Lengths lengths;
};

void time_pack(benchmark::State& state, const BatchShape& shape) {
  const RaggedBatch x(shape);
  compare_with_table(
      state, [&] { return pack(x.padded, Layout::bshd, x.lengths); },
      [&] { return x.compute_token_indices(); },
      [&](const at::Tensor& index) { return x.padded.flatten(0, 1).index_select(0, index); });
}

void time_unpack(benchmark::State& state, const BatchShape& shape) {
  const RaggedBatch x(shape);
  const at::Tensor packed = pack(x.padded, Layout::bshd, x.lengths);
  compare_with_table(
      state, [&] { return unpack(packed, Layout::bshd, x.lengths); },
      [&] { return x.compute_token_indices(); },
      [&](const at::Tensor& index) {
        at::Tensor padded = at::zeros_like(x.padded);
        padded.flatten(0, 1).index_copy_(0, index, packed);
        return padded;
      });
}

[[maybe_unused]] const bool registered = [] {
  for (const auto& [name, run] : {std::pair{"rope/half", &time_rope_half},
                                  {"rope/interleaved", &time_rope_interleaved},
                                  {"packing/pack", &time_pack},
                                  {"packing/unpack", &time_unpack}}) {
    for (const BatchShape& shape : {BatchShape{2, 17, 8, 16}, BatchShape{4, 500, 8, 64},
                                    BatchShape{2, 4096, 8, 128}, BatchShape{2000, 12, 2, 32}}) {
      register_interleaved(std::format("{}/{}x{}x{}x{}", name, shape.batch, shape.seq_len,
                                       shape.heads, shape.head_dim),
                           10, [shape, run](benchmark::State& state) {
                             at::manual_seed(0);
                             run(state, shape);
                           });
    }
  }
  return true;
}();

}  // namespace
}  // namespace shardcheck::benchmarks
