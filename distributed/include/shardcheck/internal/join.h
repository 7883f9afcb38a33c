#pragma once

#include <format>
#include <ranges>
#include <string>
#include <string_view>

namespace shardcheck {

/// Formats each element of `items`, and concatenates the results with `separator` between them.
template <std::ranges::input_range Range>
std::string join(Range&& items, std::string_view separator) {
  std::string text;
  std::string_view prefix;
  for (const auto& item : items) {
    text += std::format("{}{}", prefix, item);
    prefix = separator;
  }
  return text;
}

}  // namespace shardcheck
