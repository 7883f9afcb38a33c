// Naive attention, written for readability: the oracle for the tiled kernel.

#include <shardcheck/reference/attention.h>

#include "problem/operands.h"
#include "tensor/token_index.h"

#include <Eigen/Core>

#include <algorithm>
#include <cmath>

namespace shardcheck {
namespace {

using detail::masked_score;
using detail::StridedView;
using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Vector = Eigen::VectorXd;

/// Returns one head of one sequence of `x`: [tokens, head_dim].
Matrix load_head(const StridedView& x, const SequenceSpan& sequence, int64_t head) {
  Matrix rows(sequence.length, x.sizes[3]);
  for (int64_t i = 0; i < sequence.length; ++i) {
    x.read_row(sequence.batch, sequence.start + i, head, rows.row(i).data());
  }
  return rows;
}

void store_head(const Matrix& rows, const StridedView& x, const SequenceSpan& sequence,
                int64_t head) {
  for (int64_t i = 0; i < sequence.length; ++i) {
    std::ranges::copy(rows.row(i), x.at<double>(sequence.batch, sequence.start + i, head));
  }
}

/// Returns bias plus ALiBi, and -inf for masked keys: [queries, keys].
Matrix compute_score_bias(const Problem& problem, int64_t sequence, int64_t head) {
  Matrix bias = Matrix::Constant(problem.get_q_layout().spans[sequence].length,
                                 problem.get_kv_layout().spans[sequence].length, masked_score);
  for (int64_t i = 0; i < bias.rows(); ++i) {
    const auto [begin, end] = problem.key_range(sequence, i);
    const std::span in_range(bias.data() + i * bias.cols() + begin, end - begin);
    std::ranges::fill(in_range, 0.0);
    problem.add_score_bias(sequence, head, i, begin, in_range);
  }
  return bias;
}

/// Zeroes the keys that are masked for all queries, since a weight of 0 would not remove a NaN.
Matrix zero_masked_keys(Matrix keys, const Matrix& bias) {
  for (int64_t j = 0; j < keys.rows(); ++j) {
    if ((bias.col(j).array() == masked_score).all()) {
      keys.row(j).setZero();
    }
  }
  return keys;
}

struct SoftmaxResult {
  Matrix weights;
  Vector sink_weights;
  Vector lse;
};

SoftmaxResult compute_softmax(const Matrix& scores, double sink) {
  SoftmaxResult softmax{Matrix::Zero(scores.rows(), scores.cols()), Vector::Zero(scores.rows()),
                        Vector::Constant(scores.rows(), masked_score)};
  for (int64_t i = 0; i < scores.rows(); ++i) {
    Eigen::RowVectorXd row(scores.cols() + 1);
    row << scores.row(i), sink;
    const double max_score = row.maxCoeff<Eigen::PropagateNaN>();
    if (max_score != masked_score) {
      row = row.unaryExpr([&](double score) { return std::exp(score - max_score); });
      softmax.weights.row(i) = row.head(scores.cols()) / row.sum();
      softmax.sink_weights[i] = row[scores.cols()] / row.sum();
      softmax.lse[i] = max_score + std::log(row.sum());
    }
  }
  return softmax;
}

/// Computes attention for one query head of one sequence, and accumulates into `dk` and `dv`.
void attend_head(const Problem& problem, const detail::InputViews& inputs,
                 const detail::OutputViews& outputs, int64_t sequence, int64_t head, Matrix& dk,
                 Matrix& dv) {
  const SequenceSpan& queries = problem.get_q_layout().spans[sequence];
  const SequenceSpan& keys = problem.get_kv_layout().spans[sequence];
  const int64_t kv_head = head / (problem.get_shape().heads / problem.get_shape().kv_heads);
  const Matrix bias = compute_score_bias(problem, sequence, head);
  const Matrix q = load_head(inputs.q, queries, head);
  const Matrix k = zero_masked_keys(load_head(inputs.k, keys, kv_head), bias);
  const Matrix v = zero_masked_keys(load_head(inputs.v, keys, kv_head), bias);

  const std::optional<double> softcap = problem.get_options().softcap;
  Matrix scores = problem.get_scale() * (q * k.transpose());
  if (softcap) {
    scores = scores.unaryExpr([&](double score) { return *softcap * std::tanh(score / *softcap); });
  }
  const SoftmaxResult softmax = compute_softmax(
      (bias.array() == masked_score).select(masked_score, scores + bias), inputs.sinks[head]);
  const Matrix out = softmax.weights * v;
  store_head(out, outputs.out, queries, head);
  std::ranges::copy(softmax.lse, outputs.lse.at<double>(0, queries.batch, head, queries.start));
  if (!inputs.dout) {
    return;
  }

  const Matrix dout = load_head(inputs.dout, queries, head);
  const Vector delta = dout.cwiseProduct(out).rowwise().sum();
  const Matrix dweights = dout * v.transpose();
  Matrix dscores = softmax.weights.cwiseProduct(dweights.colwise() - delta);
  if (outputs.dsinks) {
    *outputs.dsinks.at<double>(0, 0, 0, head) -= softmax.sink_weights.dot(delta);
  }
  for (int64_t i = 0; outputs.dbias && i < queries.length; ++i) {
    for (int64_t j = 0; j < keys.length; ++j) {
      *outputs.dbias.at<double>(keys.batch, head, queries.start + i, keys.start + j) +=
          dscores(i, j);
    }
  }
  if (softcap) {
    dscores.array() *= 1 - (scores / *softcap).array().square();
  }
  dscores *= problem.get_scale();
  store_head(dscores * k, outputs.dq, queries, head);
  dk += Matrix(dscores.transpose()) * q;
  dv += Matrix(softmax.weights.transpose()) * dout;
}

AttentionResult attend_all_heads(const Problem& problem, const detail::InputViews& inputs) {
  const AttentionShape& shape = problem.get_shape();
  const int64_t group_size = shape.heads / shape.kv_heads;
  const auto outputs = detail::allocate_outputs(problem, static_cast<bool>(inputs.dout));
  for (int64_t sequence = 0; sequence < std::ssize(problem.get_kv_layout().spans); ++sequence) {
    const SequenceSpan& keys = problem.get_kv_layout().spans[sequence];
    for (int64_t kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      Matrix dk = Matrix::Zero(keys.length, shape.head_dim);
      Matrix dv = Matrix::Zero(keys.length, shape.v_head_dim);
      for (int64_t head = kv_head * group_size; head < (kv_head + 1) * group_size; ++head) {
        attend_head(problem, inputs, outputs, sequence, head, dk, dv);
      }
      if (inputs.dout) {
        store_head(dk, outputs.dk, keys, kv_head);
        store_head(dv, outputs.dv, keys, kv_head);
      }
    }
  }
  return outputs.to_result();
}

}  // namespace

AttentionResult attention_definition(const Problem& problem, const at::Tensor& q,
                                     const at::Tensor& k, const at::Tensor& v,
                                     const at::Tensor& dout) {
  detail::InputViews inputs = detail::read_inputs(problem, q, k, v, dout);
  const Layout layout = problem.get_options().layout;
  const std::optional<Rope>& rope = problem.get_options().rope;
  if (!rope) {
    return attend_all_heads(problem, inputs);
  }
  const at::Tensor q_positions = problem.compute_q_positions();
  const at::Tensor kv_positions = problem.compute_kv_positions();
  inputs.q = detail::make_strided_view(apply_rope(q, layout, *rope, q_positions), layout, "q");
  inputs.k = detail::make_strided_view(apply_rope(k, layout, *rope, kv_positions), layout, "k");
  AttentionResult result = attend_all_heads(problem, inputs);
  if (dout.defined()) {
    result.dq = apply_rope_backward(result.dq, layout, *rope, q_positions);
    result.dk = apply_rope_backward(result.dk, layout, *rope, kv_positions);
  }
  return result;
}

}  // namespace shardcheck
