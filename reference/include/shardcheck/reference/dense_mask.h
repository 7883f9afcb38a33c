#pragma once

#include <shardcheck/reference/problem.h>

#include <ATen/core/Tensor.h>

namespace shardcheck {

/// Returns the mask as bool [batch, heads or 1, queries, keys], false where a key is masked.
///
/// `q_index` and `kv_index` are 1-D int64 indices on the sequence axis, such as one rank's, with -1
/// for shard padding; undefined selects all. Padding and other packed sequences are masked.
at::Tensor boolean_mask(const Problem& problem, const at::Tensor& q_index = {},
                        const at::Tensor& kv_index = {});

/// Returns the fp64 term to add to the scores: bias plus ALiBi, and -inf where masked. The shape is
/// [batch, heads or 1, queries, keys]; `q_index` and `kv_index` are as for `boolean_mask`.
at::Tensor additive_mask(const Problem& problem, const at::Tensor& q_index = {},
                         const at::Tensor& kv_index = {});

}  // namespace shardcheck
