#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

namespace shardcheck {

/// Weights, inputs, outputs or gradients, by name.
using NamedTensors = std::map<std::string, at::Tensor>;

}  // namespace shardcheck
