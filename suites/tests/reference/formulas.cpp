#include "formulas.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

namespace shardcheck::test {
namespace {

constexpr long double two_pi = 2 * std::numbers::pi_v<long double>;

std::vector<int64_t> get_lens(const Lengths& lengths, int64_t batch, int64_t seq_len) {
  std::vector<int64_t> lens = lengths.lens;
  for (size_t n = 1; n < lengths.cu_seqlens.size(); ++n) {
    lens.push_back(lengths.cu_seqlens[n] - lengths.cu_seqlens[n - 1]);
  }
  return lens.empty() ? std::vector<int64_t>(batch, seq_len) : lens;
}

Lengths get_kv_lengths(const Sample& x) {
  return x.options.kv.value_or(x.shape.kv_rows == x.shape.q_rows ? x.options.q : Lengths{});
}

std::optional<TokenLocation> find_token(const Sample& x, const Lengths& lengths, int64_t seq_len,
                                        int64_t batch, int64_t index) {
  const std::vector<int64_t> lens = get_lens(lengths, x.shape.batch, seq_len);
  int64_t packed_offset = 0;
  for (int64_t n = 0; n < std::ssize(lens); packed_offset += lens[n++]) {
    int64_t first =
        lengths.cu_seqlens_padded.empty() ? packed_offset : lengths.cu_seqlens_padded[n];
    if (x.options.layout != Layout::thd) {
      first = lengths.padding == PaddingSide::left ? seq_len - lens[n] : 0;
    }
    if ((x.options.layout == Layout::thd || n == batch) && index >= first &&
        index < first + lens[n]) {
      return TokenLocation{n, index - first, lens[n]};
    }
  }
  return std::nullopt;
}

/// Returns -1 for a negative `token`.
int64_t get_document_index(const std::vector<int64_t>& documents, int64_t token) {
  int64_t document = token < 0 ? -1 : 0;
  for (const int64_t length : documents) {
    token -= length;
    document += token >= 0 ? 1 : 0;
  }
  return document;
}

bool is_attended(const Mask& mask, const TokenLocation& query, const TokenLocation& key) {
  const int64_t j = key.token;
  const int64_t p =
      query.token + (mask.align == MaskAlignment::bottom_right ? key.length - query.length : 0);
  const bool is_future = mask.causal && j > p && j >= mask.prefix;
  const bool is_left_of_window = mask.window[0] != -1 && p - j > mask.window[0];
  const bool is_right_of_window = mask.window[1] != -1 && j - p > mask.window[1];
  const bool is_other_chunk = mask.chunk != 0 && (p < 0 || p / mask.chunk != j / mask.chunk);
  const bool is_other_document =
      !mask.documents.empty() &&
      get_document_index(mask.documents, p) != get_document_index(mask.documents, j);
  const bool is_masked_key = std::ranges::count(mask.hidden_keys, j) > 0;
  return query.sequence == key.sequence && !is_future && !is_left_of_window &&
         !is_right_of_window && !is_other_chunk && !is_other_document && !is_masked_key;
}

/// Returns [heads, q_rows, kv_rows] for one batch entry, from all options except the dense tensors.
at::Tensor compute_mask_and_alibi(const Sample& x, int64_t batch) {
  const at::Tensor& option = x.options.alibi_slopes;
  const int64_t sequence_count = std::ssize(get_lens(x.options.q, x.shape.batch, x.shape.q_rows));
  const at::Tensor slopes = (option.defined() ? option.to(at::kDouble) : at::zeros({}, at::kDouble))
                                .expand({sequence_count, x.shape.heads});
  const auto slope = slopes.accessor<double, 2>();
  at::Tensor bias =
      at::full({x.shape.heads, x.shape.q_rows, x.shape.kv_rows}, masked_score, at::kDouble);
  auto element = bias.accessor<double, 3>();
  std::vector<std::optional<TokenLocation>> keys(x.shape.kv_rows);
  for (int64_t column = 0; column < x.shape.kv_rows; ++column) {
    keys[column] = find_key(x, batch, column);
  }
  for (int64_t row = 0; row < x.shape.q_rows; ++row) {
    const std::optional<TokenLocation> query = find_query(x, batch, row);
    for (int64_t column = 0; query && column < x.shape.kv_rows; ++column) {
      const std::optional<TokenLocation>& key = keys[column];
      if (!key || !is_attended(x.options.mask, *query, *key)) {
        continue;
      }
      const int64_t distance = std::abs(query->token + key->length - query->length - key->token);
      for (int64_t head = 0; head < x.shape.heads; ++head) {
        element[head][row][column] = -slope[query->sequence][head] * static_cast<double>(distance);
      }
    }
  }
  return bias;
}

int64_t get_default_position(const Sample& x, const TokenLocation& location) {
  const std::vector<int64_t> keys = get_lens(get_kv_lengths(x), x.shape.batch, x.shape.kv_rows);
  int64_t position = location.token;
  if (x.options.mask.align == MaskAlignment::bottom_right) {
    position += keys[location.sequence] - location.length;
  }
  if (x.options.layout == Layout::thd && !x.options.rope->restart) {
    for (int64_t previous = 0; previous < location.sequence; ++previous) {
      position += keys[previous];
    }
  }
  return position;
}

at::Tensor compute_positions(const Sample& x, decltype(&find_query) locate_token, int64_t seq_len,
                             const at::Tensor& input_positions) {
  const int64_t axes = std::max<int64_t>(std::ssize(x.options.rope->axes), 1);
  const at::Tensor positions = at::zeros({x.shape.batch, seq_len, axes}, at::kLong);
  const at::Tensor expanded =
      input_positions.defined() ? input_positions.expand_as(positions) : positions;
  for (int64_t batch = 0; batch < x.shape.batch; ++batch) {
    for (int64_t token = 0; token < seq_len; ++token) {
      const std::optional<TokenLocation> location = locate_token(x, batch, token);
      for (int64_t axis = 0; location && axis < axes; ++axis) {
        positions.accessor<int64_t, 3>()[batch][token][axis] =
            x.options.rope->offset + (input_positions.defined()
                                          ? expanded.accessor<int64_t, 3>()[batch][token][axis]
                                          : get_default_position(x, *location));
      }
    }
  }
  return positions;
}

long double compute_yarn_frequency(const Rope& rope, int64_t pair, int64_t channel_count,
                                   long double base_frequency) {
  // Returns the pair that completes `rotations` periods over the original context.
  const auto find_pair = [&](long double rotations) {
    return channel_count / 2.0L * logl(rope.original_length / rotations / two_pi) /
           logl(rope.theta);
  };
  const long double low = std::max(0.0L, floorl(find_pair(rope.beta_fast)));
  const long double high = std::min(channel_count - 1.0L, ceill(find_pair(rope.beta_slow)));
  const long double ramp =
      std::clamp((pair - low) / (high == low ? 0.001L : high - low), 0.0L, 1.0L);
  return base_frequency * (1 - ramp) + base_frequency / rope.factor * ramp;
}

long double compute_llama3_frequency(const Rope& rope, long double base_frequency) {
  const long double wavelength = two_pi / base_frequency;
  if (wavelength < rope.original_length / rope.high_freq_factor) {
    return base_frequency;
  }
  if (wavelength > rope.original_length / rope.low_freq_factor) {
    return base_frequency / rope.factor;
  }
  const long double smooth = (rope.original_length / wavelength - rope.low_freq_factor) /
                             (rope.high_freq_factor - rope.low_freq_factor);
  return (1 - smooth) * base_frequency / rope.factor + smooth * base_frequency;
}

long double compute_frequency(const Rope& rope, int64_t pair, int64_t channel_count) {
  const long double base_frequency = 1 / powl(rope.theta, 2.0L * pair / channel_count);
  switch (rope.scaling) {
    case RopeScaling::linear:
      return base_frequency / rope.factor;
    case RopeScaling::yarn:
      return compute_yarn_frequency(rope, pair, channel_count, base_frequency);
    case RopeScaling::llama3:
      return compute_llama3_frequency(rope, base_frequency);
    default:
      return base_frequency;
  }
}

}  // namespace

std::optional<TokenLocation> find_query(const Sample& x, int64_t batch, int64_t index) {
  return find_token(x, x.options.q, x.shape.q_rows, batch, index);
}

std::optional<TokenLocation> find_key(const Sample& x, int64_t batch, int64_t index) {
  return find_token(x, get_kv_lengths(x), x.shape.kv_rows, batch, index);
}

at::Tensor compute_expected_bias(const Sample& x) {
  std::vector<at::Tensor> entries(x.shape.batch);
  for (int64_t batch = 0; batch < x.shape.batch; ++batch) {
    entries[batch] = compute_mask_and_alibi(x, batch);
  }
  at::Tensor bias = at::stack(entries);
  if (x.options.bias.defined()) {
    bias = bias + x.options.bias.to(at::kDouble);
  }
  if (x.options.attn_mask.defined()) {
    bias = bias.masked_fill(~x.options.attn_mask, masked_score);
  }
  if (x.options.key_mask.defined()) {
    bias = bias.masked_fill(~x.options.key_mask.unsqueeze(1).unsqueeze(1), masked_score);
  }
  return bias;
}

at::Tensor compute_expected_q_positions(const Sample& x) {
  return compute_positions(x, find_query, x.shape.q_rows, x.options.q_positions);
}

at::Tensor compute_expected_kv_positions(const Sample& x) {
  return compute_positions(x, find_key, x.shape.kv_rows, x.options.kv_positions);
}

at::Tensor compute_rotation_matrices(const Rope& rope, const at::Tensor& positions,
                                     int64_t head_dim) {
  const int64_t rotary_dim = rope.rotary_dim == 0 ? head_dim : rope.rotary_dim;
  const std::vector<int64_t> axes = rope.axes.empty() ? std::vector{rotary_dim} : rope.axes;
  const long double amplitude = rope.scaling == RopeScaling::yarn
                                    ? rope.attention_factor.value_or(1 + std::log(rope.factor) / 10)
                                    : 1;
  const at::Tensor flat_positions = positions.flatten(0, 1);
  const at::Tensor matrices = at::eye(head_dim, at::kDouble).repeat({flat_positions.size(0), 1, 1});
  for (int64_t token = 0; token < flat_positions.size(0); ++token) {
    auto matrix = matrices.accessor<double, 3>()[token];
    int64_t pair = 0;
    for (int64_t axis = 0; axis < std::ssize(axes); ++axis) {
      for (int64_t n = 0; n < axes[axis] / 2; ++n, ++pair) {
        const long double angle = flat_positions.accessor<int64_t, 2>()[token][axis] *
                                  compute_frequency(rope, n, axes[axis]);
        const int64_t a = rope.pairing == RopePairing::half ? pair : 2 * pair;
        const int64_t b = rope.pairing == RopePairing::half ? pair + rotary_dim / 2 : 2 * pair + 1;
        matrix[a][a] = matrix[b][b] = static_cast<double>(amplitude * cosl(angle));
        matrix[b][a] = static_cast<double>(amplitude * sinl(angle));
        matrix[a][b] = -matrix[b][a];
      }
    }
  }
  return matrices.unflatten(0, {positions.size(0), positions.size(1)});
}

at::Tensor apply_rotation_matrices(const at::Tensor& x, const Rope& rope,
                                   const at::Tensor& positions) {
  return at::matmul(x, compute_rotation_matrices(rope, positions, x.size(3)).mT());
}

}  // namespace shardcheck::test
