#pragma once

#include <shardcheck/reference/layout.h>

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

namespace shardcheck {

/// The channels that are rotated as a pair: c and c + rotary_dim / 2 (`half`), or 2c and 2c + 1.
enum class RopePairing { half, interleaved };

enum class RopeScaling { none, linear, yarn, llama3 };

/// Rotary position embedding. Pair c is rotated by position * theta^(-2c / rotary_dim).
struct Rope {
  RopePairing pairing = RopePairing::half;
  double theta = 10000;
  /// Added to every position; may be negative.
  int64_t offset = 0;
  /// The number of leading channels that are rotated; 0 means all.
  int64_t rotary_dim = 0;
  /// Whether positions restart at each packed sequence, or continue across sequences.
  bool restart = true;
  /// Channels for each position axis, such as {16, 56, 56}; each axis has separate frequencies.
  std::vector<int64_t> axes;

  RopeScaling scaling = RopeScaling::none;
  double factor = 1;
  /// YaRN and Llama-3: the context length before it was extended.
  int64_t original_length = 8192;
  /// YaRN.
  double beta_fast = 32;
  double beta_slow = 1;
  /// YaRN: multiplies cos and sin. The default is 0.1 ln(factor) + 1.
  std::optional<double> attention_factor;
  /// Llama-3.
  double low_freq_factor = 1;
  double high_freq_factor = 4;

  bool operator==(const Rope&) const = default;
};

/// Returns the radians per position of each channel pair, after scaling.
std::vector<double> compute_rope_frequencies(const Rope& rope, int64_t head_dim);

/// Returns the factor on cos and sin: 1, except for YaRN.
double compute_rope_amplitude(const Rope& rope);

/// Returns the fp64 angles [..., pairs] for `positions`, int64 [..., axes]. Ignores `rope.offset`.
at::Tensor rope_angles(const Rope& rope, const at::Tensor& positions, int64_t head_dim);

/// Rotates `x` in `layout` by `positions`, int64 [batch or 1, seq_len, axes]. Returns fp64.
at::Tensor apply_rope(const at::Tensor& x, Layout layout, const Rope& rope,
                      const at::Tensor& positions);

/// Returns the gradient of `apply_rope`'s input, by applying the inverse rotation to `grad`.
at::Tensor apply_rope_backward(const at::Tensor& grad, Layout layout, const Rope& rope,
                               const at::Tensor& positions);

/// The frames, height and width of an image, in tokens.
using ImageGrid = std::array<int64_t, 3>;

/// Returns Qwen-Image's positions for `text_tokens` followed by `images`: int64 [tokens, 3].
at::Tensor qwen_image_positions(int64_t text_tokens, const std::vector<ImageGrid>& images);

}  // namespace shardcheck
