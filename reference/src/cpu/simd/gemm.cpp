#include "cpu/simd/gemm.h"

#include "cpu/simd/targets.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/gemm.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardcheck::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using D = hn::CappedTag<double, max_simd_lanes>;
constexpr D d;
constexpr int64_t lanes = hn::MaxLanes(d);

// The microtile of C that stays in registers, with space for one row of B and one element of A.
constexpr int microtile_rows = 6;
constexpr int microtile_vectors = HWY_REGISTERS >= 32 ? 4 : 2;

/// Prefetches into the L2 cache, half a line per call, which about matches the memory bandwidth.
struct Prefetcher {
  const double* next;
  const double* end;

  HWY_INLINE void prefetch_next() {
    __builtin_prefetch(next, /*rw=*/0, /*locality=*/2);
    next += std::min<int64_t>(max_simd_lanes / 2, end - next);
  }
};

template <int RowCount, int VectorCount>
HWY_INLINE void multiply_microtile(const GemmParams& p, int64_t row, int64_t column,
                                   Prefetcher& local_prefetcher) {
  const Matrix c{p.c.get_row(row) + column, p.c.stride};
  hn::Vec<D> sums[RowCount][VectorCount];
  HWY_UNROLL(24)
  for (int n = 0; n < RowCount * VectorCount; ++n) {
    sums[n / VectorCount][n % VectorCount] = hn::Zero(d);
  }

  const double* a = p.a + row * p.a_row_stride;
  const double* b = p.b.data + column;
  HWY_UNROLL(2)
  for (int64_t step = 0; step < p.depth; ++step, a += p.a_depth_stride, b += p.b.stride) {
    local_prefetcher.prefetch_next();
    HWY_UNROLL(24)
    for (int n = 0; n < RowCount * VectorCount; ++n) {
      hn::Vec<D>& sum = sums[n / VectorCount][n % VectorCount];
      sum = hn::MulAdd(hn::Set(d, a[n / VectorCount * p.a_row_stride]),
                       hn::Load(d, b + n % VectorCount * lanes), sum);
    }
  }

  if (p.accumulate_mode == AccumulateMode::add) {
    HWY_UNROLL(24)
    for (int n = 0; n < RowCount * VectorCount; ++n) {
      hn::Vec<D>& sum = sums[n / VectorCount][n % VectorCount];
      sum = hn::Add(sum, hn::Load(d, c.get_row(n / VectorCount) + n % VectorCount * lanes));
    }
  } else if (p.accumulate_mode == AccumulateMode::rescale_and_add) {
    HWY_UNROLL(24)
    for (int n = 0; n < RowCount * VectorCount; ++n) {
      hn::Vec<D>& sum = sums[n / VectorCount][n % VectorCount];
      const int64_t lane = n % VectorCount * lanes;
      sum = hn::MulAdd(hn::Load(d, c.get_row(n / VectorCount) + lane),
                       hn::Load(d, p.rescale + column + lane), sum);
    }
  }
  HWY_UNROLL(24)
  for (int n = 0; n < RowCount * VectorCount; ++n) {
    hn::Store(sums[n / VectorCount][n % VectorCount], d,
              c.get_row(n / VectorCount) + n % VectorCount * lanes);
  }
}

/// Computes the rows from `row` on in microtiles of `RowCount`, and the remainder in a smaller one.
template <int RowCount, int VectorCount>
HWY_NOINLINE void multiply_rows(const GemmParams& params, int64_t row, int64_t column,
                                Prefetcher& prefetcher) {
  // A vector store may alias the arguments, but not these local copies.
  const GemmParams p = params;
  Prefetcher local_prefetcher = prefetcher;
  for (; row + RowCount <= p.row_count; row += RowCount) {
    multiply_microtile<RowCount, VectorCount>(p, row, column, local_prefetcher);
  }
  prefetcher = local_prefetcher;
  if constexpr (RowCount > 1) {
    if (row < p.row_count) {
      multiply_rows<RowCount - 1, VectorCount>(params, row, column, prefetcher);
    }
  }
}

template <int VectorCount>
void multiply_columns(const GemmParams& p, int64_t column, Prefetcher& prefetcher) {
  for (; column + VectorCount * lanes <= p.column_count; column += VectorCount * lanes) {
    multiply_rows<microtile_rows, VectorCount>(p, 0, column, prefetcher);
  }
  if constexpr ((VectorCount - 1) * lanes >= max_simd_lanes) {
    multiply_columns<VectorCount - 1>(p, column, prefetcher);
  }
}

void run_gemm(const GemmParams& params) {
  // Prefetching an unmapped address is slow.
  const double* first = params.prefetch.empty() ? params.a : params.prefetch.data();
  Prefetcher prefetcher{first, first + params.prefetch.size()};
  multiply_columns<microtile_vectors>(params, 0, prefetcher);
}

}  // namespace
}  // namespace shardcheck::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardcheck::simd {

void run_gemm(const GemmParams& params) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(run_gemm)(params);
}

}  // namespace shardcheck::simd
#endif
