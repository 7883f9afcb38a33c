#pragma once

#include <shardcheck/implementation.h>

#include <string_view>
#include <vector>

namespace shardcheck {

/// Returns the known-good attention implementations, with their contracts.
std::vector<Implementation> list_builtin_strategies();

/// Returns the built-in strategy `name`. Throws std::invalid_argument if there is none.
Implementation builtin_strategy(std::string_view name);

}  // namespace shardcheck
