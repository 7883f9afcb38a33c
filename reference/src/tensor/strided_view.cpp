#include "tensor/strided_view.h"

#include "common/check_argument.h"

#include <ATen/EmptyTensor.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <memory>

namespace shardcheck::detail {
namespace {

/// Requests huge pages, best effort. With small pages, faults and TLB misses cost more than copying
/// a large tensor, and a tenth of a long backward pass.
void prefer_huge_pages(void* data, size_t bytes) {
  constexpr size_t huge_page_bytes = size_t{2} << 20;
  if (bytes >= 2 * huge_page_bytes &&
      std::align(huge_page_bytes, huge_page_bytes, data, bytes) != nullptr) {
    madvise(data, bytes / huge_page_bytes * huge_page_bytes, MADV_HUGEPAGE);
  }
}

/// axes[n] is the axis of `x` that becomes axis n, or negative for a new axis of size 1.
StridedView make_permuted_view(const at::Tensor& x, const Index4& axes) {
  StridedView view{.tensor = to_cpu_tensor(x)};
  // mutable_data_ptr() would materialize a copy-on-write input.
  view.data = const_cast<void*>(view.tensor.const_data_ptr());
  view.dtype = view.tensor.scalar_type();
  for (size_t n = 0; n < axes.size(); ++n) {
    if (axes[n] >= 0 && x.size(axes[n]) != 1) {
      view.sizes[n] = x.size(axes[n]);
      // An empty tensor has a null pointer, on which arithmetic is undefined.
      view.strides[n] = x.numel() == 0 ? 0 : view.tensor.stride(axes[n]);
    }
  }
  return view;
}

}  // namespace

void check_dense(const at::Tensor& x, std::string_view argument) {
  check_argument(x.defined(), "{} must be a tensor, got an undefined tensor", argument);
  if (x.is_nested() || x.layout() != at::kStrided) {
    check_argument(false, "{} must be a dense tensor, got layout {}", argument,
                   x.is_nested() ? "Nested" : c10::str(x.layout()));
  }
  check_argument(!x.is_meta(), "{} must have data, got a meta tensor", argument);
}

bool is_materialized_on_cpu(const at::Tensor& x) {
  // Lazily negated, conjugated and zero tensors do not store their logical values.
  return x.is_cpu() && x.layout() == at::kStrided && !x.is_quantized() && !x.is_neg() &&
         !x.is_conj() && !x._is_zerotensor();
}

at::Tensor to_cpu_tensor(const at::Tensor& x) {
  if (x.is_floating_point() && x.element_size() == 1) {
    return x.detach().to(at::kCPU, at::kFloat);
  }
  return is_materialized_on_cpu(x) ? x
                                   : x.detach().to(at::kCPU, x.scalar_type(), false, /*copy=*/true);
}

void StridedView::read_row(int64_t a, int64_t b, int64_t c, double* dst) const {
  visit_data([&](const auto* values) {
    const auto* src = values + get_offset(a, b, c);
    for (int64_t n = 0; n < sizes[3]; ++n) {
      dst[n] = static_cast<double>(src[n * strides[3]]);
    }
  });
}

StridedView make_strided_view(const at::Tensor& x) {
  if (!x.defined()) {
    return {};
  }
  return make_permuted_view(x, {x.dim() - 4, x.dim() - 3, x.dim() - 2, x.dim() - 1});
}

Index4 get_bshd_sizes(const at::Tensor& x, Layout layout, std::string_view argument) {
  check_dense(x, argument);
  check_argument(x.is_floating_point(), "{} must have a floating-point dtype, got {}", argument,
                 c10::toString(x.scalar_type()));
  const int64_t axis_count = layout == Layout::thd ? 3 : 4;
  check_argument(x.dim() == axis_count, "{} must have {} axes for its layout, got shape {}",
                 argument, axis_count, x.sizes());
  return {layout == Layout::thd ? 1 : x.size(get_batch_axis(layout)),
          x.size(get_sequence_axis(layout)), x.size(get_head_axis(layout)), x.size(-1)};
}

StridedView make_strided_view(const at::Tensor& x, Layout layout, std::string_view argument) {
  get_bshd_sizes(x, layout, argument);
  return make_permuted_view(
      x, {get_batch_axis(layout), get_sequence_axis(layout), get_head_axis(layout), x.dim() - 1});
}

std::vector<int64_t> read_index(const at::Tensor& index, int64_t min_value, int64_t end,
                                std::string_view argument) {
  check_dense(index, argument);
  check_argument(index.dim() == 1 && index.scalar_type() == at::kLong,
                 "{} must be 1-D int64, got {} {}", argument, c10::toString(index.scalar_type()),
                 index.sizes());
  const StridedView view = make_strided_view(index);
  std::vector<int64_t> values(index.numel());
  for (int64_t n = 0; n < std::ssize(values); ++n) {
    values[n] = *view.at<int64_t>(0, 0, 0, n);
    check_argument(values[n] >= min_value && values[n] < end, "{}[{}] must be in [{}, {}], got {}",
                   argument, n, min_value, end - 1, values[n]);
  }
  return values;
}

at::Tensor allocate_uninitialized(at::IntArrayRef sizes, at::ScalarType dtype) {
  at::Tensor x = at::detail::empty_cpu(sizes, dtype);
  prefer_huge_pages(x.mutable_data_ptr(), x.nbytes());
  return x;
}

at::Tensor allocate_zeros(at::IntArrayRef sizes, at::ScalarType dtype) {
  at::Tensor x = allocate_uninitialized(sizes, dtype);
  std::fill_n(static_cast<std::byte*>(x.mutable_data_ptr()), x.nbytes(), std::byte{0});
  return x;
}

}  // namespace shardcheck::detail
