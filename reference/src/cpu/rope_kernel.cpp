#include "cpu/rope_kernel.h"

#include "common/thread_pool.h"
#include "problem/validate.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace shardcheck {
namespace detail {
namespace {

/// The number of tokens in one table of cosines and sines.
constexpr int64_t table_token_count = 32;

std::unique_ptr<double[]> allocate_table(const simd::RopeParams& params, int64_t token_count) {
  return std::make_unique_for_overwrite<double[]>(std::min(token_count, table_token_count) *
                                                  params.get_table_stride());
}

simd::HeadsView make_heads_view(const StridedView& x, const simd::RowSelection& rows) {
  return {x.at<double>(rows.batch, rows.first, 0), x.strides[1], x.strides[2]};
}

/// Copies all heads of `rows` to the fp64 tensor `dst`.
void convert_rows(const StridedView& src, const simd::RowSelection& rows, const StridedView& dst) {
  for (int64_t n = 0; n < rows.count; ++n) {
    for (int64_t head = 0; head < src.sizes[2]; ++head) {
      src.read_row(rows.batch, rows[n], head, dst.at<double>(rows.batch, rows[n], head));
    }
  }
}

at::Tensor rotate_tensor(const at::Tensor& x, Layout layout, const Rope& rope,
                         const at::Tensor& positions, RotationDirection direction) {
  const StridedView src = make_strided_view(x, layout, "x");
  check_positions(positions, rope, src.sizes[0], src.sizes[1], "positions");
  const RopeRotation rotation(rope, positions, src.sizes[3]);
  at::Tensor result = allocate_uninitialized(x.sizes());
  rotation.apply_rotation(src, direction, make_strided_view(result, layout, "x"));
  return result;
}

}  // namespace

RopeRotation::RopeRotation(const Rope& rope, const at::Tensor& positions, int64_t head_dim)
    : positions_(to_cpu_tensor(positions).contiguous()),
      first_position_(positions_.const_data_ptr<int64_t>()),
      batch_stride_(positions.size(0) == 1 ? 0 : positions.size(1)),
      axis_count_(get_position_axis_count(rope)),
      pairing_(rope.pairing),
      amplitude_(compute_rope_amplitude(rope)) {
  const std::vector<double> frequencies = compute_rope_frequencies(rope, head_dim);
  pair_count_ = std::ssize(frequencies);
  frequencies_.resize(axis_count_ * simd::round_up_to_simd_width(pair_count_));
  double* axis_frequencies = frequencies_.data();
  int64_t pair = 0;
  for (const int64_t channel_count : get_axis_channels(rope, head_dim)) {
    std::copy_n(frequencies.begin() + pair, channel_count / 2, axis_frequencies + pair);
    pair += channel_count / 2;
    axis_frequencies += simd::round_up_to_simd_width(pair_count_);
  }
}

simd::RopeParams RopeRotation::make_params(RotationDirection direction) const {
  return {.interleaved = pairing_ == RopePairing::interleaved,
          .pair_count = pair_count_,
          .axis_count = axis_count_,
          .frequencies = frequencies_.data(),
          .cos_factor = amplitude_,
          .sin_factor = direction == RotationDirection::forward ? amplitude_ : -amplitude_};
}

const int64_t* RopeRotation::get_position(int64_t batch, int64_t token) const {
  return first_position_ + (batch * batch_stride_ + token) * axis_count_;
}

double RopeRotation::compute_angle(int64_t batch, int64_t token, int64_t pair) const {
  double angle = 0;
  for (int64_t axis = 0; axis < axis_count_; ++axis) {
    angle += static_cast<double>(get_position(batch, token)[axis]) *
             frequencies_[axis * simd::round_up_to_simd_width(pair_count_) + pair];
  }
  return angle;
}

void RopeRotation::apply_rotation(const simd::RowSelection& rows, RotationDirection direction,
                                  simd::Matrix x) const {
  const simd::RopeParams params = make_params(direction);
  const int64_t run_length = rows.indices == nullptr ? table_token_count : 1;
  const auto table = allocate_table(params, rows.count);
  for (int64_t n = 0; n < rows.count; n += run_length) {
    const int64_t count = std::min(run_length, rows.count - n);
    simd::fill_cos_sin_table(params, get_position(rows.batch, rows[n]), count, table.get());
    simd::apply_rotation(params, table.get(), count, 1, {x.get_row(n), x.stride},
                         {x.get_row(n), x.stride});
  }
}

void RopeRotation::apply_rotation(const StridedView& src, RotationDirection direction,
                                  const StridedView& dst) const {
  const simd::RopeParams params = make_params(direction);
  const int64_t batch_size = src.sizes[0];
  const int64_t heads = src.sizes[2];
  const int64_t head_dim = src.sizes[3];
  const bool can_read_directly =
      src.dtype == at::kDouble && src.strides[3] == 1 && 2 * pair_count_ == head_dim;
  // An item is a run of tokens of one batch entry. Entries with shared positions reuse the table.
  const int64_t item_count = simd::ceil_div(src.sizes[1], table_token_count) * batch_size;
  const int64_t item_bytes = table_token_count * heads * head_dim * int64_t{sizeof(double)};
  parallel_copy(item_count, item_bytes, [&](int64_t first, int64_t end) {
    const auto table = allocate_table(params, src.sizes[1]);
    const int64_t* table_position = nullptr;
    for (int64_t item = first; item < end; ++item) {
      const int64_t token = item / batch_size * table_token_count;
      const simd::RowSelection rows{item % batch_size, 0,
                                    std::min(table_token_count, src.sizes[1] - token), token};
      const int64_t* position = get_position(rows.batch, token);
      if (std::exchange(table_position, position) != position) {
        simd::fill_cos_sin_table(params, table_position, rows.count, table.get());
      }
      if (!can_read_directly) {
        convert_rows(src, rows, dst);
      }
      simd::apply_rotation(params, table.get(), rows.count, heads,
                           make_heads_view(can_read_directly ? src : dst, rows),
                           make_heads_view(dst, rows));
    }
  });
}

std::optional<RopeRotation> make_rotation(const Problem& problem, bool is_kv) {
  return problem.get_options().rope.transform([&](const Rope& rope) {
    return RopeRotation(rope,
                        is_kv ? problem.compute_kv_positions() : problem.compute_q_positions(),
                        problem.get_shape().head_dim);
  });
}

}  // namespace detail

at::Tensor apply_rope(const at::Tensor& x, Layout layout, const Rope& rope,
                      const at::Tensor& positions) {
  return detail::rotate_tensor(x, layout, rope, positions, detail::RotationDirection::forward);
}

at::Tensor apply_rope_backward(const at::Tensor& grad, Layout layout, const Rope& rope,
                               const at::Tensor& positions) {
  return detail::rotate_tensor(grad, layout, rope, positions, detail::RotationDirection::backward);
}

}  // namespace shardcheck
