#pragma once

#include <shardcheck/distributed/rank.h>

#include <string_view>

namespace shardcheck {

/// Adds the warning `text` to the current run of `rank`, and thereby to the report of a check.
void add_warning(const Rank& rank, std::string_view text);

}  // namespace shardcheck
