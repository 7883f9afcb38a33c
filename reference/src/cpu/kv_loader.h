#pragma once

#include "cpu/kernel_context.h"
#include "cpu/scratch_arena.h"
#include "cpu/simd/tile.h"

#include <cstdint>
#include <span>

namespace shardcheck::cpu {

/// Rows of K and V, or of their gradients, in fp64. Each key is followed by its value.
struct KvRows {
  simd::Matrix k;
  simd::Matrix v;

  /// Returns the number of doubles for one key and its value.
  static int64_t get_stride(const KernelContext& context) {
    return get_scratch_stride(simd::round_up_to_simd_width(context.get_head_dim()) +
                              context.get_v_head_dim());
  }

  static KvRows allocate_rows(const KernelContext& context, int64_t row_count,
                              ScratchArena& scratch) {
    const simd::Matrix k = scratch.allocate_matrix(row_count, get_stride(context));
    const int64_t v_offset = simd::round_up_to_simd_width(context.get_head_dim());
    return {k, {row_count > 0 ? k.data + v_offset : k.data, k.stride}};
  }

  std::span<double> get_memory(KeyRange keys) const {
    return {k.get_row(keys.begin), k.get_row(keys.end)};
  }

  explicit operator bool() const { return k.data != nullptr; }
  KvRows slice_rows(int64_t n) const { return {k.slice_rows(n), v.slice_rows(n)}; }
};

/// One KV head of one sequence.
struct KvHeadTask {
  int64_t sequence = 0;
  int64_t kv_head = 0;
  /// All keys and values, or empty if blocks load each tile on demand.
  KvRows preloaded;
  /// The accumulators of dK and dV, or empty if they are not requested.
  KvRows gradients;
};

/// Converts `keys` and their values to fp64 in `dst`, and applies RoPE to the keys.
void load_keys(const KernelContext& context, const KvHeadTask& task, KeyRange keys, KvRows dst);

/// Writes the accumulated gradients of `keys` to the outputs dK and dV.
void store_key_gradients(const KernelContext& context, const KvHeadTask& task, KeyRange keys);

}  // namespace shardcheck::cpu
