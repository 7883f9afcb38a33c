// The element-wise reductions of collectives.
#include "engine/op.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>

namespace shardcheck::comm {
namespace {

/// Calls `visitor` with a value of the C++ type that `dtype` is reduced in. Returns false if
/// `dtype` is unsupported.
template <typename Visitor>
bool dispatch_element_type(c10::ScalarType dtype, const Visitor& visitor) {
  using enum c10::ScalarType;
  const auto try_dtype = [&](c10::ScalarType candidate, auto value) {
    return c10::toRealValueType(dtype) == candidate && (visitor(value), true);
  };
  return try_dtype(Float, float{}) || try_dtype(Double, double{}) ||
         try_dtype(BFloat16, c10::BFloat16{}) || try_dtype(Half, c10::Half{}) ||
         try_dtype(Float8_e4m3fn, c10::Float8_e4m3fn{}) ||
         try_dtype(Float8_e5m2, c10::Float8_e5m2{}) || try_dtype(Long, int64_t{}) ||
         try_dtype(Int, int32_t{}) || try_dtype(Short, int16_t{}) || try_dtype(Char, int8_t{}) ||
         try_dtype(Byte, uint8_t{}) || try_dtype(UInt16, uint16_t{}) ||
         try_dtype(UInt32, uint32_t{}) || try_dtype(UInt64, uint64_t{}) ||
         try_dtype(Bool, uint8_t{});
}

/// Sets accumulator[i] = binary_op(accumulator[i], chunk[i]) for each chunk. Uses memcpy because a
/// deserialized chunk may be unaligned.
template <typename T, typename BinaryOp>
void fold_chunks(const SharedBuffer& accumulator, std::span<const SharedBuffer> chunks,
                 BinaryOp binary_op) {
  std::byte* const out = accumulator.data();
  const size_t size = accumulator.size();
  for (const SharedBuffer& chunk : chunks) {
    const std::byte* const in = chunk.data();
    for (size_t offset = 0; offset < size; offset += sizeof(T)) {
      T a;
      T b;
      std::memcpy(&a, out + offset, sizeof(T));
      std::memcpy(&b, in + offset, sizeof(T));
      a = static_cast<T>(binary_op(a, b));
      std::memcpy(out + offset, &a, sizeof(T));
    }
  }
}

template <typename T>
void reduce_floats(Reduction reduction, const SharedBuffer& accumulator,
                   std::span<const SharedBuffer> other_chunks) {
  using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;
  const auto apply_scale = [scale = Compute(T(Compute{1} / Compute(other_chunks.size() + 1)))](
                               Compute x) { return Compute(T(x * scale)); };
  switch (reduction) {
    case Reduction::avg:
      fold_chunks<T>(accumulator, {&accumulator, 1},
                     [&](Compute a, Compute) { return apply_scale(a); });
      return fold_chunks<T>(accumulator, other_chunks,
                            [&](Compute a, Compute b) { return a + apply_scale(b); });
    case Reduction::product:
      return fold_chunks<T>(accumulator, other_chunks, std::multiplies<Compute>());
    // Propagate NaN, so that a reduction cannot discard poison.
    case Reduction::min:
      return fold_chunks<T>(accumulator, other_chunks,
                            [](Compute a, Compute b) { return b < a || std::isnan(b) ? b : a; });
    case Reduction::max:
      return fold_chunks<T>(accumulator, other_chunks,
                            [](Compute a, Compute b) { return b > a || std::isnan(b) ? b : a; });
    default:
      return fold_chunks<T>(accumulator, other_chunks, std::plus<Compute>());
  }
}

template <typename T>
void reduce_integers(Reduction reduction, const SharedBuffer& accumulator,
                     std::span<const SharedBuffer> other_chunks) {
  using Modular = uint64_t;
  using Compute = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  switch (reduction) {
    case Reduction::avg:
      fold_chunks<T>(accumulator, other_chunks, std::plus<Modular>());
      return fold_chunks<T>(accumulator, {&accumulator, 1}, [&](Compute a, Compute) {
        return a / Compute(other_chunks.size() + 1);
      });
    case Reduction::product:
      return fold_chunks<T>(accumulator, other_chunks, std::multiplies<Modular>());
    case Reduction::min:
      return fold_chunks<T>(accumulator, other_chunks, [](T a, T b) { return std::min(a, b); });
    case Reduction::max:
      return fold_chunks<T>(accumulator, other_chunks, [](T a, T b) { return std::max(a, b); });
    case Reduction::band:
      return fold_chunks<T>(accumulator, other_chunks, std::bit_and<T>());
    case Reduction::bor:
      return fold_chunks<T>(accumulator, other_chunks, std::bit_or<T>());
    case Reduction::bxor:
      return fold_chunks<T>(accumulator, other_chunks, std::bit_xor<T>());
    default:
      return fold_chunks<T>(accumulator, other_chunks, std::plus<Modular>());
  }
}

}  // namespace

bool is_bitwise(Reduction reduction) {
  return reduction == Reduction::band || reduction == Reduction::bor ||
         reduction == Reduction::bxor;
}

bool can_reduce(Reduction reduction, c10::ScalarType dtype) {
  if (!dispatch_element_type(dtype, [](auto) {})) {
    return false;
  }
  if (c10::isComplexType(dtype)) {
    return reduction == Reduction::sum || reduction == Reduction::avg;
  }
  if (dtype == c10::ScalarType::Bool) {
    return reduction != Reduction::avg;
  }
  return !(c10::isFloatingType(dtype) && is_bitwise(reduction));
}

SharedBuffer reduce_chunks(Reduction reduction, c10::ScalarType dtype,
                           std::span<const SharedBuffer> chunks) {
  if (dtype == c10::ScalarType::Bool && reduction == Reduction::sum) {
    reduction = Reduction::max;
  }
  SharedBuffer accumulator(chunks[0].size());
  copy_bytes(accumulator.data(), chunks[0].data(), accumulator.size());
  dispatch_element_type(dtype, [&]<typename T>(T) {
    if constexpr (std::is_integral_v<T>) {
      reduce_integers<T>(reduction, accumulator, chunks.subspan(1));
    } else {
      reduce_floats<T>(reduction, accumulator, chunks.subspan(1));
    }
  });
  return accumulator;
}

}  // namespace shardcheck::comm
