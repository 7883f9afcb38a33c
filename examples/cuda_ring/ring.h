#pragma once

#include <nccl.h>

/// One rank's shards: fp32 tensors of shape [tokens, heads, head_dim].
struct RingArguments {
  const float* q;
  const float* k;
  const float* v;
  float* out;
  /// 2 * heads + 4 * heads * head_dim floats for each token of the largest shard.
  float* workspace;
  /// In host memory: the global offset of each rank's shard, then the total token count.
  const int* shard_offsets;
  int heads;
  int head_dim;
  float scale;
  bool causal;
};

/// Rotates K and V through the ranks of `comm`, and blocks until `out` is written. Throws
/// std::runtime_error on a CUDA or NCCL error.
void ring_attention(const RingArguments& arguments, ncclComm_t comm);
