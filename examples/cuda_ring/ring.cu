// Ring attention in CUDA C++ over raw NCCL calls. It depends on neither shardcheck nor LibTorch.
// Compiled as plain C++, the kernel becomes a loop over host memory.
#include "ring.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace {

/// One KV block and the local queries. `row_max` and `row_sum` are the online softmax state.
struct RingStep {
  RingArguments args;
  float* row_max;
  float* row_sum;
  int row_count;
  int first_query;
  int first_key;
  int key_count;
  bool is_first;
};

/// Updates one row, a (query, head) pair, with the KV block of `step`.
__host__ __device__ void update_row(const RingStep& step, int row) {
  const RingArguments& args = step.args;
  const int query = step.first_query + row / args.heads;
  const float* q = args.q + row * args.head_dim;
  float* out = args.out + row * args.head_dim;
  float row_max = step.is_first ? -INFINITY : step.row_max[row];
  float row_sum = step.is_first ? 0 : step.row_sum[row];
  for (int key = 0; key < step.key_count && (!args.causal || step.first_key + key <= query);
       ++key) {
    const int offset = (key * args.heads + row % args.heads) * args.head_dim;
    float score = 0;
    for (int d = 0; d < args.head_dim; ++d) {
      score += q[d] * args.k[offset + d];
    }
    score *= args.scale;
    const float new_max = fmaxf(row_max, score);
    const float rescaled_sum = row_sum * expf(row_max - new_max);
    const float weight = expf(score - new_max);
    for (int d = 0; d < args.head_dim; ++d) {
      const float accumulated = row_sum == 0 ? 0 : rescaled_sum * out[d];
      out[d] = (accumulated + weight * args.v[offset + d]) / (rescaled_sum + weight);
    }
    row_max = new_max;
    row_sum = rescaled_sum + weight;
  }
  step.row_max[row] = row_max;
  step.row_sum[row] = row_sum;
}

#ifdef __CUDACC__
__global__ void update_rows(RingStep step) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row < step.row_count) {
    update_row(step, row);
  }
}

void launch_step(const RingStep& step) {
  constexpr int block_size = 128;
  update_rows<<<step.row_count / block_size + 1, block_size, 0, cudaStreamPerThread>>>(step);
}

void synchronize_stream() {
  cudaStreamSynchronize(cudaStreamPerThread);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(cudaGetErrorString(error));
  }
}
#else
void launch_step(const RingStep& step) {
  for (int row = 0; row < step.row_count; ++row) {
    update_row(step, row);
  }
}

void synchronize_stream() {}
#endif

void check_nccl(ncclResult_t result) {
  if (result != ncclSuccess) {
    throw std::runtime_error(ncclGetLastError(nullptr));
  }
}

}  // namespace

void ring_attention(const RingArguments& args, ncclComm_t comm) {
  int rank = 0;
  int world_size = 0;
  check_nccl(ncclCommUserRank(comm, &rank));
  check_nccl(ncclCommCount(comm, &world_size));
  const auto get_shard_length = [&](int owner) {
    return args.shard_offsets[owner + 1] - args.shard_offsets[owner];
  };
  int max_shard_length = 0;
  for (int owner = 0; owner < world_size; ++owner) {
    max_shard_length = std::max(max_shard_length, get_shard_length(owner));
  }
  const int token_stride = args.heads * args.head_dim;
  float* const kv_buffers = args.workspace + 2 * max_shard_length * args.heads;
  const int next_rank = (rank + 1) % world_size;
  const int previous_rank = (rank + world_size - 1) % world_size;

  RingStep step = {args,
                   args.workspace,
                   args.workspace + max_shard_length * args.heads,
                   get_shard_length(rank) * args.heads,
                   args.shard_offsets[rank],
                   0,
                   0,
                   true};
  for (int step_index = 0; step_index < world_size; ++step_index) {
    const int owner = (rank + world_size - step_index) % world_size;
    if (step_index > 0) {
      // Double-buffered, since a group must not receive into a buffer that it sends.
      float* const k = kv_buffers + step_index % 2 * 2 * max_shard_length * token_stride;
      float* const v = k + max_shard_length * token_stride;
      check_nccl(ncclGroupStart());
      check_nccl(ncclSend(step.args.k, step.key_count * token_stride, ncclFloat, next_rank, comm,
                          cudaStreamPerThread));
      check_nccl(ncclSend(step.args.v, step.key_count * token_stride, ncclFloat, next_rank, comm,
                          cudaStreamPerThread));
      check_nccl(ncclRecv(k, get_shard_length(owner) * token_stride, ncclFloat, previous_rank, comm,
                          cudaStreamPerThread));
      check_nccl(ncclRecv(v, get_shard_length(owner) * token_stride, ncclFloat, previous_rank, comm,
                          cudaStreamPerThread));
      check_nccl(ncclGroupEnd());
      step.args.k = k;
      step.args.v = v;
    }
    step.is_first = step_index == 0;
    step.first_key = args.shard_offsets[owner];
    step.key_count = get_shard_length(owner);
    launch_step(step);
  }
  synchronize_stream();
}
