#pragma once

#include <shardcheck/equivalence.h>
#include <shardcheck/layout_check.h>

#include <vector>

namespace shardcheck {

/// Returns the known-good layers: "tp-attention", "tp-mlp", "tp-layer", their "sp-" variants,
/// "cp-tp-layer", "joint-block" and "packed-layer".
std::vector<Equivalence> list_builtin_layers();

/// Returns "packed-layer": an eager transformer layer to pass to `packed_and_padded`.
UserLayer make_packed_layer();

}  // namespace shardcheck
