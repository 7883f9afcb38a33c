#include "cpu/simd/rope.h"

#include "cpu/simd/targets.h"

#include <cmath>
#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/rope.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// After highway.h.
#include <hwy/cache_control.h>
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace shardcheck::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using D = hn::CappedTag<double, max_simd_lanes>;
using V = hn::Vec<D>;
constexpr D d;
constexpr int64_t lanes = hn::MaxLanes(d);

HWY_INLINE void compute_cos_sin(V angle, V& cos, V& sin) {
  if (HWY_LIKELY(hn::AllTrue(d, hn::Lt(hn::Abs(angle), hn::Set(d, 0x1p30))))) {
    // Highway's SinCos needs small angles, so multiples of 2 pi are subtracted first. 2 pi is split
    // so that `periods` times each of its first two terms is exact, with or without FMA.
    const V periods = hn::Round(hn::Mul(angle, hn::Set(d, std::numbers::inv_pi / 2)));
    for (const double term : {0x1.921fb4p+2, 0x1.4442dp-22, 0x1.8469898cc517p-46}) {
      angle = hn::NegMulAdd(periods, hn::Set(d, term), angle);
    }
    hn::SinCos(d, angle, sin, cos);
    return;
  }
  HWY_ALIGN double values[2 * lanes];
  hn::Store(angle, d, values);
  for (int64_t n = 0; n < lanes; ++n) {
    values[lanes + n] = std::sin(values[n]);
    values[n] = std::cos(values[n]);
  }
  cos = hn::Load(d, values);
  sin = hn::Load(d, values + lanes);
}

void fill_cos_sin_table(const RopeParams& input_params, const int64_t* positions,
                        int64_t token_count, double* table) {
  // A vector store may alias `input_params`, but not this local copy.
  const RopeParams params = input_params;
  for (int64_t token = 0; token < token_count; ++token, table += params.get_table_stride()) {
    for (int64_t n = 0; n < params.pair_count; n += lanes) {
      V angle = hn::Zero(d);
      for (int64_t axis = 0; axis < params.axis_count; ++axis) {
        angle = hn::MulAdd(
            hn::Set(d, static_cast<double>(positions[token * params.axis_count + axis])),
            hn::LoadU(d, params.frequencies + axis * round_up_to_simd_width(params.pair_count) + n),
            angle);
      }
      V cos;
      V sin;
      compute_cos_sin(angle, cos, sin);
      cos = hn::Mul(cos, hn::Set(d, params.cos_factor));
      sin = hn::Mul(sin, hn::Set(d, params.sin_factor));
      if (params.interleaved) {
        hn::StoreInterleaved2(cos, cos, d, table + 2 * n);
        hn::StoreInterleaved2(hn::Neg(sin), sin, d, table + params.get_sine_offset() + 2 * n);
      } else {
        hn::StoreU(cos, d, table + n);
        hn::StoreU(sin, d, table + params.get_sine_offset() + n);
      }
    }
  }
}

HWY_INLINE void rotate_half_pairs(int64_t pair_count, const double* cos, const double* sin,
                                  const double* src, double* dst) {
  int64_t n = 0;
  for (; n + lanes <= pair_count; n += lanes) {
    const V a = hn::LoadU(d, src + n);
    const V b = hn::LoadU(d, src + pair_count + n);
    const V c = hn::LoadU(d, cos + n);
    const V s = hn::LoadU(d, sin + n);
    hn::StoreU(hn::NegMulAdd(b, s, hn::Mul(a, c)), d, dst + n);
    hn::StoreU(hn::MulAdd(a, s, hn::Mul(b, c)), d, dst + pair_count + n);
  }
  for (; n < pair_count; ++n) {
    const double a = src[n];
    const double b = src[pair_count + n];
    dst[n] = a * cos[n] - b * sin[n];
    dst[pair_count + n] = b * cos[n] + a * sin[n];
  }
}

HWY_INLINE void rotate_interleaved_pairs(int64_t channel_count, const double* cos,
                                         const double* sin, const double* src, double* dst) {
  int64_t n = 0;
#if HWY_TARGET != HWY_SCALAR
  for (; n + lanes <= channel_count; n += lanes) {
    const V x = hn::LoadU(d, src + n);
    const V cos_term = hn::Mul(x, hn::LoadU(d, cos + n));
    hn::StoreU(hn::MulAdd(hn::Reverse2(d, x), hn::LoadU(d, sin + n), cos_term), d, dst + n);
  }
#endif
  for (; n < channel_count; n += 2) {
    const double a = src[n];
    const double b = src[n + 1];
    dst[n] = a * cos[n] + b * sin[n];
    dst[n + 1] = b * cos[n + 1] + a * sin[n + 1];
  }
}

void apply_rotation(const RopeParams& input_params, const double* table, int64_t token_count,
                    int64_t heads, HeadsView src, HeadsView dst) {
  const RopeParams params = input_params;
  for (int64_t token = 0; token < token_count; ++token, table += params.get_table_stride()) {
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t n = 0; token + 1 < token_count && n < 2 * params.pair_count;
           n += max_simd_lanes) {
        hwy::Prefetch(src.at(token + 1, head) + n);
        hwy::Prefetch(dst.at(token + 1, head) + n);
      }
      if (params.interleaved) {
        rotate_interleaved_pairs(2 * params.pair_count, table, table + params.get_sine_offset(),
                                 src.at(token, head), dst.at(token, head));
      } else {
        rotate_half_pairs(params.pair_count, table, table + params.get_sine_offset(),
                          src.at(token, head), dst.at(token, head));
      }
    }
  }
}

}  // namespace
}  // namespace shardcheck::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardcheck::simd {

void fill_cos_sin_table(const RopeParams& input_params, const int64_t* positions,
                        int64_t token_count, double* table) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(fill_cos_sin_table)(input_params, positions, token_count,
                                                        table);
}

void apply_rotation(const RopeParams& input_params, const double* table, int64_t token_count,
                    int64_t heads, HeadsView src, HeadsView dst) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(apply_rotation)(input_params, table, token_count, heads, src,
                                                    dst);
}

}  // namespace shardcheck::simd
#endif
