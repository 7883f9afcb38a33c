#pragma once

#include <format>
#include <string>
#include <string_view>
#include <type_traits>

namespace shardcheck::html {

/// Escaped HTML. Create it with `format_html`, so that no text is inserted unescaped.
struct Html {
  std::string text;

  Html& operator+=(const Html& other) {
    text += other.text;
    return *this;
  }
};

inline std::string_view escape_html(const Html& html) {
  return html.text;
}

inline std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (!std::string_view("<>&\"'").contains(c)) {
      escaped += c;
    } else {
      escaped += std::format("&#{};", static_cast<int>(c));
    }
  }
  return escaped;
}

template <class Number>
  requires std::is_arithmetic_v<Number>
Number escape_html(Number number) {
  return number;
}

/// Formats like `std::format`, escaping every argument except numbers and Html.
template <class... Values>
Html format_html(
    std::format_string<decltype(escape_html(std::declval<const Values&>()))...> pattern,
    const Values&... values) {
  return {std::format(pattern, escape_html(values)...)};
}

}  // namespace shardcheck::html
