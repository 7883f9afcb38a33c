#include "engine/op.h"

#include <shardcheck/internal/join.h>

#include <algorithm>
#include <array>
#include <format>
#include <functional>
#include <ranges>

namespace shardcheck::comm {
namespace {

template <typename Number>
std::string format_truncated_range(std::span<const Number> numbers, std::string_view separator) {
  constexpr size_t max_length = 10;
  if (numbers.size() <= max_length) {
    return join(numbers, separator);
  }
  return std::format("{0}{1}...{1}{2}", join(numbers.first(max_length - 3), separator), separator,
                     join(numbers.last(2), separator));
}

/// Formats `counts` as one number if all are equal, and otherwise as a list.
std::string format_counts(std::span<const int64_t> counts) {
  if (std::ranges::count(counts, counts[0]) == std::ssize(counts)) {
    return std::format("{}", counts[0]);
  }
  return std::format("[{}]", format_truncated_range(counts, ", "));
}

std::string format_op_sizes(const Op& op) {
  switch (op.kind) {
    case OpKind::send:
    case OpKind::all_reduce:
      return std::format("{}", op.send_counts[0]);
    case OpKind::recv:
      return std::format("{}", op.recv_counts[0]);
    case OpKind::reduce:
    case OpKind::gather:
      return std::format("{}", op.send_counts[op.peer]);
    case OpKind::broadcast:
    case OpKind::scatter:
      return std::format("{}", op.recv_counts[op.peer]);
    case OpKind::all_gather:
      return format_counts(op.recv_counts);
    case OpKind::reduce_scatter:
      return format_counts(op.send_counts);
    default:
      return std::format("sends {}, receives {}", format_counts(op.send_counts),
                         format_counts(op.recv_counts));
  }
}

SharedBuffer concatenate_chunks(std::span<const SharedBuffer> chunks) {
  const auto chunk_sizes = chunks | std::views::transform(&SharedBuffer::size);
  const size_t size = std::ranges::fold_left(chunk_sizes, size_t{0}, std::plus());
  if (const auto only_chunk = std::ranges::find(chunks, size, &SharedBuffer::size);
      only_chunk != chunks.end()) {
    return *only_chunk;
  }
  SharedBuffer result(size);
  std::byte* destination = result.data();
  for (const SharedBuffer& chunk : chunks) {
    copy_bytes(destination, chunk.data(), chunk.size());
    destination += chunk.size();
  }
  return result;
}

}  // namespace

bool has_root(OpKind kind) {
  return kind == OpKind::broadcast || kind == OpKind::reduce || kind == OpKind::gather ||
         kind == OpKind::scatter;
}

bool sends_same_to_all(OpKind kind) {
  return kind != OpKind::scatter && kind != OpKind::reduce_scatter && kind != OpKind::all_to_all;
}

std::string_view to_string(OpKind kind) {
  static constexpr std::array names = {"send",       "recv",           "barrier",    "broadcast",
                                       "all_reduce", "reduce",         "all_gather", "gather",
                                       "scatter",    "reduce_scatter", "all_to_all"};
  return names.at(static_cast<size_t>(kind));
}

std::string_view to_string(Reduction reduction) {
  static constexpr std::array names = {"none", "sum",  "avg", "product", "min",
                                       "max",  "band", "bor", "bxor"};
  return names.at(static_cast<size_t>(reduction));
}

std::vector<SharedBuffer> split_input(const Op& op) {
  const size_t element_size = c10::elementSize(op.dtype);
  const bool is_shared_input = sends_same_to_all(op.kind);
  std::vector<SharedBuffer> chunks;
  chunks.reserve(op.send_counts.size());
  size_t offset = 0;
  for (const int64_t count : op.send_counts) {
    chunks.push_back(op.input.slice(offset, count * element_size));
    offset += is_shared_input ? 0 : count * element_size;
  }
  return chunks;
}

SharedBuffer combine_chunks(const Op& op, std::span<const SharedBuffer> chunks) {
  return op.reduction == Reduction::none ? concatenate_chunks(chunks)
                                         : reduce_chunks(op.reduction, op.dtype, chunks);
}

std::string format_op(const Op& op, std::span<const int> members) {
  if (op.kind == OpKind::barrier) {
    return "barrier()";
  }
  std::string text =
      std::format("{}({} x {}", to_string(op.kind), format_op_sizes(op), c10::toString(op.dtype));
  if (op.kind == OpKind::recv && op.peer == any_source) {
    text += " from any rank";
  } else if (is_point_to_point(op.kind)) {
    text += std::format(" {} rank {}", op.kind == OpKind::send ? "to" : "from", members[op.peer]);
  }
  if (op.reduction != Reduction::none) {
    text += std::format(", {}", to_string(op.reduction));
  }
  if (has_root(op.kind)) {
    text += std::format(", root {}", members[op.peer]);
  }
  if (op.tag != 0) {
    text += std::format(", tag {}", op.tag);
  }
  return text + ")";
}

std::string make_failure_kind(std::string_view category, const Op& op) {
  return std::format("{}:{}:{}:{}{}{}", category, to_string(op.kind), c10::toString(op.dtype),
                     to_string(op.reduction), op.peer == any_source ? ":any-source" : "",
                     op.tag != 0 ? ":tagged" : "");
}

std::string format_truncated_list(std::span<const int> numbers, std::string_view separator) {
  return format_truncated_range(numbers, separator);
}

}  // namespace shardcheck::comm
