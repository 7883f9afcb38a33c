#pragma once

#include <shardcheck/reference/layout.h>

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

// Raw access to tensor memory. One ATen op takes microseconds, as long as a small attention call.
namespace shardcheck::detail {

using Index4 = std::array<int64_t, 4>;

/// A 4-D view of a tensor in CPU memory. An axis of size 1 has stride 0, so it broadcasts.
struct StridedView {
  at::Tensor tensor;
  void* data = nullptr;
  at::ScalarType dtype = at::kDouble;
  Index4 sizes = {1, 1, 1, 1};
  Index4 strides = {};

  explicit operator bool() const { return tensor.defined(); }

  int64_t get_offset(int64_t a, int64_t b, int64_t c, int64_t d = 0) const {
    return a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }

  template <typename T>
  T* at(int64_t a, int64_t b, int64_t c, int64_t d = 0) const {
    return static_cast<T*>(data) + get_offset(a, b, c, d);
  }

  /// Calls `f` with the data as a pointer to the view's floating-point type.
  template <typename F>
  void visit_data(F&& f) const {
    switch (dtype) {
      case at::kBFloat16:
        return f(static_cast<const at::BFloat16*>(data));
      case at::kHalf:
        return f(static_cast<const at::Half*>(data));
      case at::kFloat:
        return f(static_cast<const float*>(data));
      default:
        return f(static_cast<const double*>(data));
    }
  }

  /// Converts the last axis at [a, b, c] to fp64 and writes it to `dst`.
  void read_row(int64_t a, int64_t b, int64_t c, double* dst) const;
};

/// Throws std::invalid_argument, naming `argument`, unless `x` is a dense tensor with data.
void check_dense(const at::Tensor& x, std::string_view argument);

/// Returns whether the logical values of `x` are stored in strided CPU memory.
bool is_materialized_on_cpu(const at::Tensor& x);

/// Returns `x`, or a copy that is materialized on the CPU. 8-bit floats become fp32.
at::Tensor to_cpu_tensor(const at::Tensor& x);

/// Returns a view of `x` with leading axes added up to four, or an empty view if `x` is undefined.
StridedView make_strided_view(const at::Tensor& x);

/// Returns [batch, seq_len, heads, head_dim] of the floating-point `x`. Errors name `argument`.
Index4 get_bshd_sizes(const at::Tensor& x, Layout layout, std::string_view argument);

/// Returns a view of `x` as [batch, seq_len, heads, head_dim]. Errors name `argument`.
StridedView make_strided_view(const at::Tensor& x, Layout layout, std::string_view argument);

/// Returns the values of the 1-D int64 `index`. Throws unless each is in [min_value, end).
std::vector<int64_t> read_index(const at::Tensor& index, int64_t min_value, int64_t end,
                                std::string_view argument);

/// Allocate contiguous CPU tensors, aligned to 64 bytes, without the dispatcher.
at::Tensor allocate_uninitialized(at::IntArrayRef sizes, at::ScalarType dtype = at::kDouble);
at::Tensor allocate_zeros(at::IntArrayRef sizes, at::ScalarType dtype = at::kDouble);

}  // namespace shardcheck::detail
