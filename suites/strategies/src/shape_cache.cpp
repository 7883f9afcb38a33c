#include "collectives.h"

#include <shardcheck/strategies/shape_cache.h>

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <array>
#include <format>
#include <stdexcept>

namespace shardcheck::strategies {

const ShardSizes& ShapeCache::get(int64_t request, const ProcessGroupPtr& group, int64_t q_len,
                                  int64_t kv_len, at::Device device) {
  if (request != request_) {
    gather_sizes(group, q_len, kv_len, device);
    request_ = request;
    group_ = group;
  }
  if (group != group_) {
    throw std::invalid_argument(std::format(
        "ShapeCache: group must not change within request {}; use one cache per group", request));
  }
  const int rank = group->getRank();
  if (sizes_.q[rank] != q_len || sizes_.kv[rank] != kv_len) {
    throw std::invalid_argument(std::format(
        "ShapeCache: q_len and kv_len must be {} and {} within request {}, got {} and {}; "
        "new shapes need a new request",
        sizes_.q[rank], sizes_.kv[rank], request, q_len, kv_len));
  }
  return sizes_;
}

void ShapeCache::gather_sizes(const ProcessGroupPtr& group, int64_t q_len, int64_t kv_len,
                              at::Device device) {
  const int world_size = group->getSize();
  if (world_size == 1) {
    sizes_ = {{q_len}, {kv_len}};
    return;
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (!receive_buffer_.defined() || receive_buffer_.numel() != 2 * world_size ||
      receive_buffer_.device() != device) {
    send_buffer_ = at::empty({2}, at::device(device).dtype(at::kLong));
    receive_buffer_ = send_buffer_.new_empty({2 * world_size});
  }
  std::array<int64_t, 2> local_sizes = {q_len, kv_len};
  send_buffer_.copy_(at::from_blob(local_sizes.data(), {2}, at::kLong));
  all_gather_single(group, receive_buffer_, send_buffer_);

  // On a GPU this copy synchronizes the stream, which is the cost that the cache avoids.
  const at::Tensor host_sizes = receive_buffer_.cpu();
  const int64_t* pairs = host_sizes.const_data_ptr<int64_t>();
  sizes_.q.resize(world_size);
  sizes_.kv.resize(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    sizes_.q[rank] = pairs[2 * rank];
    sizes_.kv[rank] = pairs[2 * rank + 1];
  }
}

}  // namespace shardcheck::strategies
