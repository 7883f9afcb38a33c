#include "cpu/simd/copy.h"

#include "cpu/simd/targets.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/copy.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// After highway.h.
#include <hwy/cache_control.h>

HWY_BEFORE_NAMESPACE();
namespace shardcheck::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using D = hn::CappedTag<double, max_simd_lanes>;
using V = hn::Vec<D>;
constexpr D d;
constexpr int64_t lanes = hn::MaxLanes(d);

/// In rows. The rows of one head are too far apart for the hardware prefetcher.
constexpr int64_t prefetch_distance = 4;

HWY_INLINE V load_vector(const double* src) {
  return hn::LoadU(d, src);
}

HWY_INLINE V load_vector(const float* src) {
  return hn::PromoteTo(d, hn::LoadU(hn::Rebind<float, D>(), src));
}

template <typename Half>
HWY_INLINE V load_half(const void* src) {
  const auto halves = hn::LoadU(hn::Rebind<Half, D>(), static_cast<const Half*>(src));
  return hn::PromoteTo(d, hn::PromoteTo(hn::Rebind<float, D>(), halves));
}

HWY_INLINE V load_vector(const at::BFloat16* src) {
  return load_half<hwy::bfloat16_t>(src);
}

HWY_INLINE V load_vector(const at::Half* src) {
  return load_half<hwy::float16_t>(src);
}

template <typename T>
bool load_typed_rows(const T* values, const detail::StridedView& src, const RowSelection rows,
                     double scale, Matrix dst) {
  const int64_t size = src.sizes[3];
  const int64_t row_stride = src.strides[1];
  const int64_t channel_stride = src.strides[3];
  const int64_t vectorized_size = channel_stride == 1 ? size / lanes * lanes : 0;
  values += src.get_offset(rows.batch, 0, rows.head);
  // x - x is NaN if x is not finite, and otherwise has no bit set.
  V nan_bits = hn::Zero(d);
  const auto store_scaled = [&](V x, double* address) HWY_ATTR {
    nan_bits = hn::Or(nan_bits, hn::Sub(x, x));
    hn::Store(hn::Mul(x, hn::Set(d, scale)), d, address);
  };
  for (int64_t n = 0; n < rows.count; ++n) {
    const T* row = values + rows[n] * row_stride;
    const T* prefetch_row =
        values + rows[std::min(n + prefetch_distance, rows.count - 1)] * row_stride;
    double* converted = dst.get_row(n);
    for (int64_t c = 0; c < vectorized_size; c += lanes) {
      hwy::Prefetch(prefetch_row + c);
      store_scaled(load_vector(row + c), converted + c);
    }
    // The remainder is converted element by element, for several rows at once: with a large channel
    // stride, adjacent rows may share cache lines.
    for (int64_t c = vectorized_size; n % max_simd_lanes == 0 && c < round_up_to_simd_width(size);
         ++c) {
      for (int64_t m = n; m < std::min(n + max_simd_lanes, rows.count); ++m) {
        dst.get_row(m)[c] =
            c < size ? static_cast<double>(values[rows[m] * row_stride + c * channel_stride]) : 0;
      }
    }
    for (int64_t c = vectorized_size; c < round_up_to_simd_width(size); c += lanes) {
      store_scaled(hn::Load(d, converted + c), converted + c);
    }
  }
  return hn::AllFalse(d, hn::IsNaN(nan_bits));
}

bool load_rows(const detail::StridedView& src, const RowSelection& rows, double scale, Matrix dst) {
  bool is_finite = true;
  src.visit_data(
      [&](const auto* values) { is_finite = load_typed_rows(values, src, rows, scale, dst); });
  return is_finite;
}

void store_rows(Matrix src, double scale, const detail::StridedView& dst,
                const RowSelection& rows) {
  const int64_t size = dst.sizes[3];
  for (int64_t n = 0; n < rows.count; ++n) {
    auto* row = dst.at<double>(rows.batch, rows[n], rows.head);
    const auto* prefetch_row = dst.at<double>(
        rows.batch, rows[std::min(n + prefetch_distance, rows.count - 1)], rows.head);
    int64_t c = 0;
    for (; c + lanes <= size; c += lanes) {
      hwy::Prefetch(prefetch_row + c);
      hn::StoreU(hn::Mul(hn::Load(d, src.get_row(n) + c), hn::Set(d, scale)), d, row + c);
    }
    for (; c < size; ++c) {
      row[c] = src.get_row(n)[c] * scale;
    }
  }
}

/// log2(lanes) perfect shuffles transpose a square of vectors.
HWY_INLINE void transpose_square(Matrix src, Matrix dst) {
  V rows[lanes];
  HWY_UNROLL(8)
  for (int64_t n = 0; n < lanes; ++n) {
    rows[n] = hn::Load(d, src.get_row(n));
  }
#if HWY_TARGET != HWY_SCALAR
  HWY_UNROLL(3)
  for (int64_t shuffle_width = 1; shuffle_width < lanes; shuffle_width *= 2) {
    V interleaved[lanes];
    HWY_UNROLL(4)
    for (int64_t n = 0; n < lanes / 2; ++n) {
      interleaved[2 * n] = hn::InterleaveWholeLower(d, rows[n], rows[n + lanes / 2]);
      interleaved[2 * n + 1] = hn::InterleaveWholeUpper(d, rows[n], rows[n + lanes / 2]);
    }
    HWY_UNROLL(8)
    for (int64_t n = 0; n < lanes; ++n) {
      rows[n] = interleaved[n];
    }
  }
#endif
  HWY_UNROLL(8)
  for (int64_t n = 0; n < lanes; ++n) {
    hn::Store(rows[n], d, dst.get_row(n));
  }
}

void transpose_matrix(Matrix src, int64_t row_count, int64_t column_count, Matrix dst) {
  for (int64_t row = 0; row < row_count; row += lanes) {
    for (int64_t column = 0; column < column_count; column += lanes) {
      transpose_square({src.get_row(row) + column, src.stride},
                       {dst.get_row(column) + row, dst.stride});
    }
  }
}

}  // namespace
}  // namespace shardcheck::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardcheck::simd {

bool load_rows(const detail::StridedView& src, const RowSelection& rows, double scale, Matrix dst) {
  HWY_EXPORT_T(table, load_rows);
  return HWY_DYNAMIC_DISPATCH_T(table)(src, rows, scale, dst);
}

void store_rows(Matrix src, double scale, const detail::StridedView& dst,
                const RowSelection& rows) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(store_rows)(src, scale, dst, rows);
}

void transpose_matrix(Matrix src, int64_t row_count, int64_t column_count, Matrix dst) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(transpose_matrix)(src, row_count, column_count, dst);
}

}  // namespace shardcheck::simd
#endif
