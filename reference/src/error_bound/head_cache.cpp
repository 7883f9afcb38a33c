#include "error_bound/head_cache.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <string_view>
#include <unordered_map>

namespace shardcheck::error_bound {
namespace {

VectorStats load_vectors(const detail::StridedView& x, const simd::RowSelection& rows,
                         const std::optional<detail::RopeRotation>& rotation = {}) {
  VectorStats result = {.x = Matrix(rows.count, x ? x.sizes[3] : 0),
                        .error_squared_norm = Array::Zero(rows.count),
                        .error_squared_l4 = Array::Zero(rows.count)};
  for (int64_t n = 0; x && n < rows.count; ++n) {
    x.read_row(rows.batch, rows[n], rows.head, result.x.row(n).data());
  }
  if (rotation) {
    rotation->apply_rotation(rows, detail::RotationDirection::forward,
                             {result.x.data(), result.x.cols()});
  }
  result.squared_norm = result.x.rowwise().squaredNorm();
  result.squared_l4 = result.x.cwiseAbs2().rowwise().norm();
  return result;
}

size_t hash_row(const Matrix& x, int64_t row) {
  const auto* bytes = reinterpret_cast<const char*>(x.data() + row * x.cols());
  return std::hash<std::string_view>()({bytes, x.cols() * sizeof(double)});
}

Array count_copies(const Matrix& qk, const Matrix& values) {
  std::vector<size_t> hashes(qk.rows());
  std::unordered_map<size_t, double> counts;
  for (int64_t n = 0; n < qk.rows(); ++n) {
    hashes[n] = 31 * hash_row(qk, n) + hash_row(values, n);
    ++counts[hashes[n]];
  }
  return Array::NullaryExpr(qk.rows(), [&](Eigen::Index n) { return counts[hashes[n]]; });
}

/// Returns indices into `token_indices`, ordered as in `global_order`. Empty if already sorted.
std::vector<int64_t> restrict_order(const std::vector<int64_t>& global_order,
                                    const SequenceSpan& sequence,
                                    const std::vector<int64_t>& token_indices) {
  std::vector<int64_t> order;
  for (const int64_t token : global_order) {
    const auto match = std::ranges::lower_bound(token_indices, token - sequence.start);
    if (match != token_indices.end() && *match == token - sequence.start) {
      order.push_back(match - token_indices.begin());
    }
  }
  return std::ranges::is_sorted(order) ? std::vector<int64_t>() : order;
}

}  // namespace

Eigen::Map<const Vector, 0, Eigen::InnerStride<>> get_row(const at::Tensor& x, int64_t batch,
                                                          int64_t token, int64_t head) {
  const auto strides = x.strides();
  return {x.const_data_ptr<double>() + batch * strides[0] + token * strides[1] + head * strides[2],
          x.size(3), Eigen::InnerStride<>(strides[3])};
}

bool HeadCache::can_cache_all(const AttentionInputs& inputs) {
  constexpr int64_t max_element_count = int64_t{1} << 26;
  const int64_t query_element_count =
      inputs.dout.defined() ? inputs.q.numel() + inputs.dout.numel() : 0;
  return inputs.k.numel() + inputs.v.numel() + query_element_count <= max_element_count;
}

HeadCache::HeadCache(const Problem& problem, const AttentionInputs& inputs,
                     const NumericsConfig& numerics, const Roundoff& roundoff)
    : problem_(problem),
      roundoff_(roundoff),
      caches_all_(can_cache_all(inputs)),
      q_(make_source(inputs.q, inputs.dout, false, numerics)),
      kv_(make_source(inputs.k, inputs.v, true, numerics)) {}

HeadCache::TokenSource HeadCache::make_source(const at::Tensor& qk, const at::Tensor& values,
                                              bool is_kv, const NumericsConfig& numerics) const {
  const Layout layout = problem_.get_options().layout;
  TokenSource result = {.qk = detail::make_strided_view(qk, layout, is_kv ? "k" : "q"),
                        .rotation = detail::make_rotation(problem_, is_kv),
                        .sequences = is_kv ? &problem_.get_kv_layout() : &problem_.get_q_layout(),
                        .order = is_kv ? &numerics.kv_order : &numerics.q_order};
  if (values.defined()) {
    result.values = detail::make_strided_view(values, layout, is_kv ? "v" : "dout");
  }
  return result;
}

void HeadCache::select_kv_head(int64_t sequence, int64_t kv_head) {
  if (!caches_all_ && !keys_.contains({sequence, kv_head})) {
    keys_.clear();
    nonzero_dout_queries_.clear();
  }
}

/// Computes the per-channel variance of rotating `x` in the compute dtype by fp32 angles.
Vector HeadCache::compute_rope_variance(const Eigen::Ref<const Vector>& x,
                                        const TokenSource& source, int64_t batch,
                                        int64_t token) const {
  Vector variance = Vector::Zero(x.size());
  if (!source.rotation) {
    return variance;
  }
  const int64_t pair_count = source.rotation->get_pair_count();
  const bool is_half_paired = problem_.get_options().rope->pairing == RopePairing::half;
  for (int64_t pair = 0; pair < pair_count; ++pair) {
    const int64_t first = is_half_paired ? pair : 2 * pair;
    const int64_t second = is_half_paired ? pair + pair_count : first + 1;
    const double angle_variance = 4 * roundoff_.accumulator *
                                  (1 + square(source.rotation->compute_angle(batch, token, pair)));
    variance[first] = (roundoff_.compute + angle_variance) * (square(x[first]) + square(x[second]));
    variance[second] = variance[first];
  }
  return variance;
}

HeadTokens HeadCache::load_tokens(const TokenSource& source, const SequenceSpan& sequence,
                                  int64_t head, std::vector<int64_t> token_indices) const {
  std::vector<int64_t> global_indices(token_indices.size());
  std::ranges::transform(token_indices, global_indices.begin(),
                         std::bind_front(std::plus(), sequence.start));
  const simd::RowSelection rows = {sequence.batch, head, std::ssize(global_indices), 0,
                                   global_indices.data()};
  HeadTokens result = {.qk = load_vectors(source.qk, rows, source.rotation),
                       .values = load_vectors(source.values, rows)};
  const double scale = std::abs(problem_.get_scale());
  const double prescale_underflow = roundoff_.underflow / (scale > 0 ? std::min(scale, 1.0) : 1);
  for (int64_t n = 0; n < std::ssize(token_indices); ++n) {
    const auto x = result.qk.x.row(n);
    Vector variance = compute_rope_variance(x, source, rows.batch, rows[n]);
    variance.array() += roundoff_.score * x.array().square() + square(prescale_underflow);
    result.qk.error_squared_norm[n] = variance.sum();
    result.qk.error_squared_l4[n] = variance.norm();
  }
  result.copy_counts = count_copies(result.qk.x, result.values.x);
  if (token_indices.size() > 1) {
    result.order = restrict_order(*source.order, sequence, token_indices);
  }
  result.token_indices = std::move(token_indices);
  return result;
}

const HeadTokens& HeadCache::get_keys(int64_t sequence, int64_t kv_head) {
  const auto [entry, is_new] = keys_.try_emplace({sequence, kv_head});
  if (is_new) {
    const SequenceSpan& keys = kv_.sequences->spans[sequence];
    auto token_indices = std::views::iota(int64_t{0}, keys.length) | std::ranges::to<std::vector>();
    entry->second = load_tokens(kv_, keys, kv_head, std::move(token_indices));
  }
  return entry->second;
}

const HeadTokens& HeadCache::get_nonzero_dout_queries(int64_t sequence, int64_t head) {
  const auto [entry, is_new] = nonzero_dout_queries_.try_emplace({sequence, head});
  if (is_new) {
    const SequenceSpan& queries = q_.sequences->spans[sequence];
    std::vector<int64_t> token_indices;
    Array dout(q_.values.sizes[3]);
    for (int64_t token = 0; token < queries.length; ++token) {
      q_.values.read_row(queries.batch, queries.start + token, head, dout.data());
      if ((dout != 0).any()) {
        token_indices.push_back(token);
      }
    }
    entry->second = load_tokens(q_, queries, head, std::move(token_indices));
  }
  return entry->second;
}

HeadTokens HeadCache::get_query(const ResultRow& row) const {
  return load_tokens(q_, q_.sequences->spans[row.sequence], row.head, {row.token});
}

double HeadCache::propagate_inverse_rope(double variance, const Vector& gradient, OutputKind kind,
                                         const ResultRow& row) const {
  const auto& rope = problem_.get_options().rope;
  if (!rope) {
    return variance;
  }
  const TokenSource& source = is_kv_gradient(kind) ? kv_ : q_;
  const SequenceSpan& sequence = source.sequences->spans[row.sequence];
  const double rotation_variance =
      compute_rope_variance(gradient, source, sequence.batch, sequence.start + row.token).sum();
  return square(std::max(1.0, compute_rope_amplitude(*rope))) * (variance + rotation_variance);
}

}  // namespace shardcheck::error_bound
