#pragma once

#include <shardcheck/equivalence.h>
#include <shardcheck/strategies/padding_hook.h>

#include <string>

namespace shardcheck::strategies {

/// Returns the plan that pads the "text" and "image" streams with their RoPE angle tables
/// ("text_angles", "image_angles") and masks ("text_mask", "image_mask").
PaddingPlan make_joint_padding_plan();

/// Creates the check of Qwen-Image's joint attention block against the reference block. The sharded
/// block requires equal shards and runs under `call_padded` with `plan`.
Equivalence make_joint_block(std::string name, const PaddingPlan& plan = make_joint_padding_plan());

}  // namespace shardcheck::strategies
