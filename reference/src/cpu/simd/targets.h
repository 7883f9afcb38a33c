#pragma once

// Include before any Highway header. The disabled x86 targets add nothing for fp64 over the next
// lower one. Scalable vectors cannot be array elements, so those CPUs use NEON or scalar code.
#define HWY_DISABLED_TARGETS                                                                       \
  (HWY_AVX10_2 | HWY_AVX3_SPR | HWY_AVX3_ZEN4 | HWY_AVX3_DL | HWY_SSE4 | HWY_SSSE3 | HWY_ALL_SVE | \
   HWY_RVV | HWY_NEON_BF16)
