#include <shardcheck/reference/rope.h>

#include "common/check_argument.h"
#include "problem/validate.h"
#include "tensor/strided_view.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace shardcheck {
namespace {

using detail::check_argument;
using detail::get_axis_channels;

constexpr double two_pi = 2 * std::numbers::pi;

/// Returns the weight of the scaled frequency under YaRN: 0 for pairs with more than `beta_fast`
/// rotations over the original context, 1 for fewer than `beta_slow`, and linear in `pair` between.
double compute_yarn_weight(const Rope& rope, double pair, double channel_count) {
  const auto find_pair = [&](double rotations) {
    return channel_count * std::log(rope.original_length / (rotations * two_pi)) /
           (2 * std::log(rope.theta));
  };
  const double low = std::max(std::floor(find_pair(rope.beta_fast)), 0.0);
  const double high = std::min(std::ceil(find_pair(rope.beta_slow)), channel_count - 1);
  if (low == high) {
    return pair > low ? 1 : 0;
  }
  return std::clamp((pair - low) / (high - low), 0.0, 1.0);
}

/// Returns the weight of the scaled frequency under Llama-3: linear in the number of rotations.
double compute_llama3_weight(const Rope& rope, double frequency) {
  const double rotations = rope.original_length * frequency / two_pi;
  const double ramp_width = rope.high_freq_factor - rope.low_freq_factor;
  return std::clamp((rope.high_freq_factor - rotations) / ramp_width, 0.0, 1.0);
}

/// Interpolates between the base frequency of `pair` and that frequency divided by `rope.factor`.
double compute_scaled_frequency(const Rope& rope, double pair, double channel_count) {
  const double frequency = std::pow(rope.theta, -2 * pair / channel_count);
  double scaled_weight = rope.scaling == RopeScaling::linear ? 1 : 0;
  if (rope.scaling == RopeScaling::yarn) {
    scaled_weight = compute_yarn_weight(rope, pair, channel_count);
  } else if (rope.scaling == RopeScaling::llama3) {
    scaled_weight = compute_llama3_weight(rope, frequency);
  }
  return std::lerp(frequency, frequency / rope.factor, scaled_weight);
}

}  // namespace

std::vector<double> compute_rope_frequencies(const Rope& rope, int64_t head_dim) {
  detail::check_rope(rope, head_dim);
  std::vector<double> frequencies;
  frequencies.reserve(head_dim / 2);
  for (const int64_t channel_count : get_axis_channels(rope, head_dim)) {
    for (int64_t pair = 0; pair < channel_count / 2; ++pair) {
      frequencies.push_back(compute_scaled_frequency(rope, pair, channel_count));
    }
  }
  return frequencies;
}

double compute_rope_amplitude(const Rope& rope) {
  if (rope.scaling != RopeScaling::yarn) {
    return 1;
  }
  return rope.attention_factor.value_or(rope.factor > 1 ? 0.1 * std::log(rope.factor) + 1 : 1);
}

at::Tensor rope_angles(const Rope& rope, const at::Tensor& positions, int64_t head_dim) {
  const std::vector<double> frequencies = compute_rope_frequencies(rope, head_dim);
  const std::vector<int64_t> axes = get_axis_channels(rope, head_dim);
  detail::check_dense(positions, "positions");
  check_argument(positions.scalar_type() == at::kLong && positions.dim() > 0 &&
                     positions.size(-1) == std::ssize(axes),
                 "positions must be int64 [..., axes] = [..., {}], got {} {}", axes.size(),
                 c10::toString(positions.scalar_type()), positions.sizes());
  const at::Tensor cpu_positions = detail::to_cpu_tensor(positions).contiguous();
  std::vector<int64_t> sizes = positions.sizes().vec();
  sizes.back() = std::ssize(frequencies);

  at::Tensor angles = detail::allocate_uninitialized(sizes);
  double* angle = angles.mutable_data_ptr<double>();
  const int64_t* position = cpu_positions.const_data_ptr<int64_t>();
  for (const int64_t* end = position + cpu_positions.numel(); position != end;) {
    const double* frequency = frequencies.data();
    for (const int64_t channel_count : axes) {
      const auto coordinate = static_cast<double>(*position++);
      for (int64_t pair = 0; pair < channel_count / 2; ++pair) {
        *angle++ = coordinate * *frequency++;
      }
    }
  }
  return angles;
}

at::Tensor qwen_image_positions(int64_t text_tokens, const std::vector<ImageGrid>& images) {
  check_argument(text_tokens >= 0, "text_tokens must be >= 0, got {}", text_tokens);
  int64_t token_count = text_tokens;
  int64_t first_text_position = 0;
  for (const auto& [frames, height, width] : images) {
    check_argument(std::min({frames, height, width}) >= 1, "images must have sizes >= 1, got {}",
                   images);
    token_count += frames * height * width;
    first_text_position = std::max({first_text_position, height / 2, width / 2});
  }

  at::Tensor positions = detail::allocate_uninitialized({token_count, 3}, at::kLong);
  int64_t* dst = positions.mutable_data_ptr<int64_t>();
  for (int64_t token = 0; token < text_tokens; ++token) {
    dst = std::fill_n(dst, 3, first_text_position + token);
  }
  for (int64_t image = 0; image < std::ssize(images); ++image) {
    const auto [frames, height, width] = images[image];
    for (int64_t token = 0; token < frames * height * width; ++token) {
      *dst++ = image + token / (height * width);
      *dst++ = token / width % height - (height + 1) / 2;
      *dst++ = token % width - (width + 1) / 2;
    }
  }
  return positions;
}

}  // namespace shardcheck
