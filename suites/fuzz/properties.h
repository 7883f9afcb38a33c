#pragma once

// Parser properties for arbitrary input, shared by the fuzzers and the seeded property tests. Each
// check returns whether the input was accepted, and throws if a property is violated.

#include <shardcheck/internal/plan.h>
#include <shardcheck/internal/safetensors.h>
#include <shardcheck/serialization.h>

#include <ATen/ops/empty.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <string_view>

namespace shardcheck::fuzzing {

inline void check_property(bool condition, const std::string& message) {
  if (!condition) {
    throw std::runtime_error(message);
  }
}

/// Returns false if `function` throws std::invalid_argument, whose message must be one line.
bool is_accepted(const auto& function) {
  try {
    function();
    return true;
  } catch (const std::invalid_argument& error) {
    const std::string message = error.what();
    check_property(!message.empty() && !message.contains('\n'),
                   "error message must be one line, got: " + message);
    return false;
  }
}

/// Returns false for valid cases that are slow to plan, and for cases with file paths.
inline bool is_cheap_to_plan(const Case& c) {
  const auto is_cheap_size = [](int64_t size) { return size < 200 || size > int64_t{1} << 26; };
  const auto is_cheap_stream = [&](const SequenceStream& stream) {
    return is_cheap_size(stream.length) &&
           std::ranges::all_of(stream.grid.value_or(ImageGrid()), [](int64_t n) { return n < 6; });
  };
  const std::string text = to_text(c);
  const auto are_cheap = [&](const auto& sizes) {
    return std::ranges::all_of(sizes, is_cheap_size);
  };
  return are_cheap(c.seq_lens) && are_cheap(c.kv_lens) && are_cheap(c.gaps) &&
         are_cheap(c.kv_gaps) && std::ranges::all_of(c.streams, is_cheap_stream) &&
         is_cheap_size(c.max_seqlen.value_or(0)) && is_cheap_size(c.kv_max_seqlen.value_or(0)) &&
         c.heads < 9 && text.size() < 400 && !text.contains('/');
}

inline bool check_case_parser(std::string_view text) {
  is_accepted([&] { parse_cases(text); });
  is_accepted([&] { parse_contract(text); });
  Case c;
  if (!is_accepted([&] { c = parse_case(text); })) {
    return false;
  }
  if (is_cheap_to_plan(c) && is_accepted([&] { format_shards(make_plan(c)); })) {
    // Invalid UTF-8 is serialized as U+FFFD, so it cannot round-trip.
    const std::string json = to_json(c);
    if (!json.contains("\uFFFD")) {
      check_property(parse_case(json) == c, "to_json round trip changed the case: " + json);
      check_property(parse_case(to_text(c)) == c,
                     "to_text round trip changed the case: " + to_text(c));
      check_property(parse_cases("{}", to_key_value_args(c)).front() == c,
                     "to_key_value_args round trip changed the case: " + json);
    }
  }
  return true;
}

inline bool check_safetensors_parser(std::string_view file) {
  const at::Tensor bytes = at::empty({std::ssize(file)}, at::kByte);
  std::ranges::copy(file, static_cast<char*>(bytes.data_ptr()));
  TensorFile contents;
  if (!is_accepted([&] { contents = parse_safetensors(bytes); })) {
    return false;
  }
  size_t total_bytes = 0;
  for (const auto& [name, tensor] : contents.tensors) {
    // Read every byte, so that AddressSanitizer detects out-of-bounds views.
    total_bytes +=
        std::string(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()).size();
  }
  check_property(total_bytes < file.size(), "total tensor bytes must be less than the file size");
  return true;
}

}  // namespace shardcheck::fuzzing
