#include "problem/operands.h"

#include "common/check_argument.h"
#include "tensor/token_index.h"

namespace shardcheck::detail {
namespace {

StridedView read_input(const at::Tensor& x, Layout layout, const Index4& sizes,
                       std::string_view argument) {
  StridedView view = make_strided_view(x, layout, argument);
  if (view.sizes != sizes) {
    check_argument(false, "{} must have shape {}, got {}", argument,
                   make_shape(layout, sizes[0], sizes[1], sizes[2], sizes[3]), x.sizes());
  }
  return view;
}

bool has_padding(const SequenceLayout& sequences) {
  int64_t token_count = 0;
  for (const SequenceSpan& sequence : sequences.spans) {
    token_count += sequence.length;
  }
  return token_count != sequences.batch * sequences.seq_len;
}

at::Tensor allocate_tensor(at::IntArrayRef sizes, bool zero_fill) {
  return zero_fill ? allocate_zeros(sizes) : allocate_uninitialized(sizes);
}

StridedView allocate_tensor(const Problem& problem, int64_t seq_len, int64_t heads,
                            int64_t head_dim, bool zero_fill) {
  const Layout layout = problem.get_options().layout;
  const at::Tensor x = allocate_tensor(
      make_shape(layout, problem.get_shape().batch, seq_len, heads, head_dim), zero_fill);
  return make_strided_view(x, layout, "result");
}

StridedView allocate_zeros_like(const at::Tensor& x) {
  return x.defined() ? make_strided_view(allocate_zeros(x.sizes())) : StridedView{};
}

}  // namespace

InputViews read_inputs(const Problem& problem, const at::Tensor& q, const at::Tensor& k,
                       const at::Tensor& v, const at::Tensor& dout) {
  const Layout layout = problem.get_options().layout;
  const auto [batch, q_rows, kv_rows, heads, kv_heads, head_dim, v_head_dim] = problem.get_shape();
  InputViews inputs{.q = read_input(q, layout, {batch, q_rows, heads, head_dim}, "q"),
                    .k = read_input(k, layout, {batch, kv_rows, kv_heads, head_dim}, "k"),
                    .v = read_input(v, layout, {batch, kv_rows, kv_heads, v_head_dim}, "v")};
  if (dout.defined()) {
    inputs.dout = read_input(dout, layout, {batch, q_rows, heads, v_head_dim}, "dout");
  }
  inputs.sinks.assign(heads, masked_score);
  if (problem.get_options().sinks.defined()) {
    make_strided_view(problem.get_options().sinks).read_row(0, 0, 0, inputs.sinks.data());
  }
  return inputs;
}

AttentionResult OutputViews::to_result() const {
  return {out.tensor, lse.tensor, dq.tensor, dk.tensor, dv.tensor, dbias.tensor, dsinks.tensor};
}

OutputViews allocate_query_outputs(const Problem& problem, int64_t seq_len, bool backward,
                                   bool zero_fill) {
  const AttentionShape& shape = problem.get_shape();
  OutputViews outputs;
  outputs.out = allocate_tensor(problem, seq_len, shape.heads, shape.v_head_dim, zero_fill);
  outputs.lse =
      make_strided_view(problem.get_options().layout == Layout::thd
                            ? allocate_tensor({shape.heads, seq_len}, zero_fill)
                            : allocate_tensor({shape.batch, shape.heads, seq_len}, zero_fill));
  if (backward) {
    outputs.dq = allocate_tensor(problem, seq_len, shape.heads, shape.head_dim, zero_fill);
  }
  return outputs;
}

OutputViews allocate_outputs(const Problem& problem, bool backward) {
  const AttentionShape& shape = problem.get_shape();
  OutputViews outputs =
      allocate_query_outputs(problem, shape.q_rows, backward, has_padding(problem.get_q_layout()));
  if (backward) {
    const bool is_padded = has_padding(problem.get_kv_layout());
    outputs.dk = allocate_tensor(problem, shape.kv_rows, shape.kv_heads, shape.head_dim, is_padded);
    outputs.dv =
        allocate_tensor(problem, shape.kv_rows, shape.kv_heads, shape.v_head_dim, is_padded);
    outputs.dbias = allocate_zeros_like(problem.get_options().bias);
    outputs.dsinks = allocate_zeros_like(problem.get_options().sinks);
  }
  return outputs;
}

}  // namespace shardcheck::detail
