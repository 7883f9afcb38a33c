#pragma once

#include <ATen/core/Tensor.h>

namespace shardcheck::sharding {

/// Returns `x` as a contiguous CPU tensor whose memory contains its values, copying if necessary.
inline at::Tensor to_host(const at::Tensor& x) {
  // The memory of a conjugate or negative view differs from its logical values.
  return (x.is_conj() || x.is_neg() ? x.resolve_conj().resolve_neg() : x).cpu().contiguous();
}

}  // namespace shardcheck::sharding
