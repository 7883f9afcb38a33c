#include "cpu/simd/softmax.h"

#include "cpu/simd/targets.h"

#include <iterator>
#include <limits>
#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/softmax.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// After highway.h.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace shardcheck::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using D = hn::CappedTag<double, max_simd_lanes>;
using V = hn::Vec<D>;
constexpr D d;
constexpr int64_t lanes = hn::MaxLanes(d);
constexpr double masked_score = -std::numeric_limits<double>::infinity();

/// Computes exp(x) in place for x <= 0, to about 1 ulp, in half the operations of Highway's Exp.
/// NaN propagates. Results below 1e-300 are flushed to 0, since denormals slow the GEMMs 100-fold.
template <int N>
HWY_INLINE void exponentiate_nonpositive(V (&x)[N]) {
  // Adding 1.5 * 2^52 rounds to an integer n, and leaves n + 1023, the exponent of 2^n, in the low
  // bits. ln 2 is split so that n times its first part is exact, with or without FMA.
  const V rounding_constant = hn::Set(d, 0x1.8p52 + 1023);
  // A Chebyshev fit of exp(r) for |r| <= ln(2) / 2, within 1.3e-17. The first term is 2.51e-8 r^11.
  constexpr double coefficients[] = {2.510038549551032e-08,
                                     2.7620088445409746e-07,
                                     2.7557268459997064e-06,
                                     2.4801521295954376e-05,
                                     0.00019841269863053618,
                                     0.0013888888917213717,
                                     0.008333333333330062,
                                     0.04166666666662413,
                                     0.16666666666666669,
                                     0.5000000000000001,
                                     1,
                                     1};
  V rounded[N];
  V r[N];
  V sum[N];
  HWY_UNROLL(8)
  for (int i = 0; i < N; ++i) {
    rounded[i] = hn::MulAdd(x[i], hn::Set(d, std::numbers::log2e), rounding_constant);
    const V n = hn::Sub(rounded[i], rounding_constant);
    r[i] = hn::NegMulAdd(n, hn::Set(d, 0x1.62e42fefap-1), x[i]);
    r[i] = hn::NegMulAdd(n, hn::Set(d, 0x1.cf79abc9e3b3ap-40), r[i]);
    sum[i] = hn::Set(d, coefficients[0]);
  }
  // Each Horner step depends on the previous one, so the N vectors are interleaved to hide latency.
  constexpr int step_count = N * std::size(coefficients);
  HWY_UNROLL(96)
  for (int n = N; n < step_count; ++n) {
    sum[n % N] = hn::MulAdd(sum[n % N], r[n % N], hn::Set(d, coefficients[n / N]));
  }
  HWY_UNROLL(8)
  for (int i = 0; i < N; ++i) {
    const auto bits = hn::BitCast(hn::RebindToUnsigned<D>(), rounded[i]);
    const V power = hn::BitCast(d, hn::ShiftLeft<52>(bits));
    x[i] = hn::IfThenZeroElse(hn::Lt(x[i], hn::Set(d, -690.0)), hn::Mul(sum[i], power));
  }
}

/// Returns the value to subtract from scores: `max`, or 0 if it is -inf, since -inf - -inf is NaN.
HWY_INLINE V get_shift(V max) {
  return hn::IfThenZeroElse(hn::Eq(max, hn::Set(d, masked_score)), max);
}

/// Computes exp(value - shift) in place over one column of vectors, `N` rows at a time. Returns
/// `total` plus their sum.
template <int N = 4>
HWY_INLINE V exponentiate_column(double* values, int64_t row_count, V shift, V total) {
  for (; row_count >= N; row_count -= N, values += N * panel_width) {
    V x[N];
    HWY_UNROLL(8)
    for (int i = 0; i < N; ++i) {
      x[i] = hn::Sub(hn::Load(d, values + i * panel_width), shift);
    }
    exponentiate_nonpositive(x);
    HWY_UNROLL(8)
    for (int i = 0; i < N; ++i) {
      hn::Store(x[i], d, values + i * panel_width);
      total = hn::Add(total, x[i]);
    }
  }
  if constexpr (N > 1) {
    return exponentiate_column<1>(values, row_count, shift, total);
  }
  return total;
}

HWY_INLINE V compute_column_max(const double* values, int64_t row_count, V max) {
  const auto load_row = [&](int64_t n) HWY_ATTR { return hn::Load(d, values + n * panel_width); };
  int64_t n = 0;
  for (; n + 6 <= row_count; n += 6) {
    const V first = hn::Max(hn::Max(load_row(n), load_row(n + 1)), load_row(n + 2));
    const V second = hn::Max(hn::Max(load_row(n + 3), load_row(n + 4)), load_row(n + 5));
    max = hn::Max(max, hn::Max(first, second));
  }
  for (; n < row_count; ++n) {
    max = hn::Max(max, load_row(n));
  }
  return max;
}

/// Replaces each vector of `tile` by f(vector, its offset in the tile, its column).
template <typename F>
HWY_INLINE void transform_tile(const Tile tile, F f) {
  for (int64_t row = 0; row < tile.row_count; ++row) {
    for (int64_t column = 0; column < tile.column_count; column += lanes) {
      const int64_t offset = row * panel_width + column;
      hn::Store(f(hn::Load(d, tile.data + offset), offset, column), d, tile.data + offset);
    }
  }
}

void apply_softcap(const Tile& scores, double softcap, double* derivatives) {
  transform_tile(scores, [=](V score, int64_t offset, int64_t) HWY_ATTR {
    const V tanh =
        hn::IfThenElse(hn::IsNaN(score), score, hn::Tanh(d, hn::Div(score, hn::Set(d, softcap))));
    if (derivatives != nullptr) {
      hn::Store(hn::NegMulAdd(tanh, tanh, hn::Set(d, 1.0)), d, derivatives + offset);
    }
    return hn::Mul(tanh, hn::Set(d, softcap));
  });
}

void add_bias(const Tile& scores, const double* bias) {
  transform_tile(scores, [=](V score, int64_t offset, int64_t) HWY_ATTR {
    const V term = hn::Load(d, bias + offset);
    return hn::IfThenElse(hn::Eq(term, hn::Set(d, masked_score)), term, hn::Add(score, term));
  });
}

void mask_outside_range(const Tile& scores, int64_t first_key, const PerQuery& begin,
                        const PerQuery& end) {
  const Tile tile = scores;
  for (int64_t column = 0; column < tile.column_count; column += lanes) {
    const V range_begin = hn::Load(d, &begin[column]);
    const V range_end = hn::Load(d, &end[column]);
    for (int64_t row = 0; row < tile.row_count; ++row) {
      const V key = hn::Set(d, static_cast<double>(first_key + row));
      const auto is_in_range = hn::And(hn::Ge(key, range_begin), hn::Lt(key, range_end));
      double* address = tile.get_row(row) + column;
      hn::Store(hn::IfThenElse(is_in_range, hn::Load(d, address), hn::Set(d, masked_score)), d,
                address);
    }
  }
}

void accumulate_weights(const Tile& scores, OnlineSoftmaxState& state) {
  for (int64_t column = 0; column < scores.column_count; column += lanes) {
    const V old_max = hn::Load(d, &state.max[column]);
    const V max = compute_column_max(scores.data + column, scores.row_count, old_max);
    V rescale[] = {hn::Sub(old_max, get_shift(max))};
    exponentiate_nonpositive(rescale);
    const V sum =
        exponentiate_column(scores.data + column, scores.row_count, get_shift(max), hn::Zero(d));
    hn::Store(max, d, &state.max[column]);
    hn::Store(rescale[0], d, &state.rescale[column]);
    hn::Store(hn::MulAdd(hn::Load(d, &state.sum[column]), rescale[0], sum), d, &state.sum[column]);
  }
}

void exponentiate_tile(const Tile& values, const PerQuery& max) {
  for (int64_t column = 0; column < values.column_count; column += lanes) {
    exponentiate_column(values.data + column, values.row_count,
                        get_shift(hn::Load(d, &max[column])), hn::Zero(d));
  }
}

void scale_columns(const Tile& tile, const double* factors) {
  transform_tile(tile, [=](V value, int64_t, int64_t column)
                           HWY_ATTR { return hn::Mul(value, hn::Load(d, factors + column)); });
}

void dot_columns(const Tile& a, const double* b, PerQuery& dots) {
  for (int64_t column = 0; column < a.column_count; column += lanes) {
    V sum = hn::Zero(d);
    for (int64_t offset = column; offset < a.row_count * panel_width; offset += panel_width) {
      sum = hn::MulAdd(hn::Load(d, a.data + offset), hn::Load(d, b + offset), sum);
    }
    hn::Store(sum, d, &dots[column]);
  }
}

void softmax_backward(const Tile& gradients, const double* unscaled, const double* factors,
                      const PerQuery& delta, double* weights) {
  transform_tile(gradients, [=, &delta](V gradient, int64_t offset, int64_t column) HWY_ATTR {
    const V weight = hn::Mul(hn::Load(d, unscaled + offset), hn::Load(d, factors + column));
    hn::Store(weight, d, weights + offset);
    return hn::Mul(weight, hn::Sub(gradient, hn::Load(d, &delta[column])));
  });
}

}  // namespace
}  // namespace shardcheck::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardcheck::simd {

void apply_softcap(const Tile& scores, double softcap, double* derivatives) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(apply_softcap)(scores, softcap, derivatives);
}

void add_bias(const Tile& scores, const double* bias) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(add_bias)(scores, bias);
}

void mask_outside_range(const Tile& scores, int64_t first_key, const PerQuery& begin,
                        const PerQuery& end) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(mask_outside_range)(scores, first_key, begin, end);
}

void accumulate_weights(const Tile& scores, OnlineSoftmaxState& state) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(accumulate_weights)(scores, state);
}

void exponentiate_tile(const Tile& values, const PerQuery& max) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(exponentiate_tile)(values, max);
}

void scale_columns(const Tile& tile, const double* factors) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(scale_columns)(tile, factors);
}

void dot_columns(const Tile& a, const double* b, PerQuery& dots) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(dot_columns)(a, b, dots);
}

void softmax_backward(const Tile& gradients, const double* unscaled, const double* factors,
                      const PerQuery& delta, double* weights) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(softmax_backward)(gradients, unscaled, factors, delta, weights);
}

}  // namespace shardcheck::simd
#endif
