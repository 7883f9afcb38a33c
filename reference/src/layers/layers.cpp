#include <shardcheck/reference/layers.h>

#include "common/check_argument.h"
#include "layers/autograd.h"
#include "layers/layer_graph.h"
#include "layers/token_gather.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <ranges>

namespace shardcheck {
namespace {

using detail::check_argument;
using layers::LayerGraph;
using layers::QkvTensors;
using layers::TokenGather;

bool has_lengths(const Lengths& lengths) {
  return !lengths.lens.empty() || !lengths.cu_seqlens.empty();
}

bool has_same_spans(const SequenceLayout& a, const SequenceLayout& b) {
  return std::ranges::equal(a.spans, b.spans, [](const SequenceSpan& x, const SequenceSpan& y) {
    return x.start == y.start && x.length == y.length;
  });
}

void set_lengths(Lengths& lengths, const at::Tensor& cu_seqlens, std::optional<int64_t> max_seqlen,
                 std::string_view argument) {
  if (cu_seqlens.defined()) {
    check_argument(cu_seqlens.dim() == 1 && cu_seqlens.numel() > 0 &&
                       at::isIntegralType(cu_seqlens.scalar_type(), /*includeBool=*/false),
                   "{} must be a nonempty 1-D integer tensor, got {} {}", argument,
                   c10::toString(cu_seqlens.scalar_type()), cu_seqlens.sizes());
    check_argument(!has_lengths(lengths),
                   "{} must be undefined if options.attention has lengths, got both", argument);
    const at::Tensor offsets = cu_seqlens.to(at::kCPU, at::kLong).contiguous();
    lengths.cu_seqlens.assign_range(std::span(offsets.const_data_ptr<int64_t>(), offsets.numel()));
  }
  lengths.max_seqlen = max_seqlen ? max_seqlen : lengths.max_seqlen;
}

/// Returns the sizes of the batch and sequence axes of hidden states `x`. Errors name `argument`.
std::pair<int64_t, int64_t> get_token_shape(const at::Tensor& x, Layout layout,
                                            std::string_view argument) {
  const bool is_packed = layout == Layout::thd;
  check_argument(x.defined(), "{} must be a tensor, got an undefined tensor", argument);
  const char* padded_axes = layout == Layout::sbhd ? "seq_len, batch" : "batch, seq_len";
  check_argument(x.dim() == (is_packed ? 2 : 3), "{} must have shape [{}, hidden_size], got {}",
                 argument, is_packed ? "tokens" : padded_axes, x.sizes());
  return {is_packed ? 1 : x.size(get_batch_axis(layout)), x.size(get_sequence_axis(layout))};
}

Problem make_problem(int64_t batch, int64_t q_rows, int64_t kv_rows, AttentionOptions attention,
                     const LayerOptions& options) {
  return {{batch, q_rows, kv_rows, options.heads, layers::get_kv_head_count(options),
           options.head_dim, options.head_dim},
          std::move(attention)};
}

/// One input of a layer: its attention options and its valid tokens, [tokens, hidden_size].
struct HiddenStates {
  AttentionOptions attention;
  TokenGather gather;
  at::Tensor tokens;
};

/// Adds `input.x` to `graph` as `name`. Errors call its lengths `lengths_name`.
HiddenStates read_hidden_states(LayerGraph& graph, const LayerInput& input,
                                const LayerOptions& options, const std::string& name = "x",
                                std::string_view lengths_name = "q") {
  const AttentionOptions attention = make_attention_options(input, options);
  const auto [batch, seq_len] = get_token_shape(input.x, attention.layout, name);
  const TokenGather gather(attention.layout, resolve_lengths(attention.layout, attention.q, batch,
                                                             seq_len, lengths_name));
  return {attention, gather, gather.gather_tokens(graph.add_input(input.x, name))};
}

/// Returns the attention output of the valid queries, [tokens, heads * head_dim].
at::Tensor attend_tokens(const Problem& problem, const TokenGather& queries,
                         const QkvTensors& qkv) {
  const TokenGather keys(problem.get_options().layout, problem.get_kv_layout());
  const at::Tensor out =
      layers::apply_attention(problem, queries.scatter_tokens(qkv.q), keys.scatter_tokens(qkv.k),
                              keys.scatter_tokens(qkv.v));
  return queries.gather_tokens(out).flatten(1);
}

void check_cache_arguments(const LayerInput& input, const LayerOptions& options) {
  check_argument(options.attention.layout != Layout::thd,
                 "layout must be bshd, sbhd or bhsd with a KV cache, got thd");
  check_argument(!input.memory.defined(), "memory must be undefined with a KV cache, got a tensor");
  check_argument(!input.dout.defined(), "dout must be undefined with a KV cache, got a tensor");
  check_argument(
      !input.cu_seqlens_kv.defined() && !options.attention.kv,
      "cu_seqlens_kv and options.attention.kv must be unset with a KV cache, got lengths");
  check_argument(options.attention.mask.align != MaskAlignment::top_left,
                 "mask.align must be bottom_right or unset with a KV cache, got top_left");
}

/// Appends each sequence's rows of `tokens` [tokens, kv_heads * head_dim] to its entry of `cache`.
void append_to_cache(const at::Tensor& tokens, const SequenceLayout& sequences,
                     std::vector<at::Tensor>& cache) {
  if (cache.empty()) {
    cache.assign(sequences.spans.size(), tokens.narrow(0, 0, 0));
  }
  check_argument(cache.size() == sequences.spans.size(), "cache must have {} sequences, got {}",
                 sequences.spans.size(), cache.size());
  int64_t start = 0;
  for (auto [entry, sequence] : std::views::zip(cache, sequences.spans)) {
    entry = layers::to_float64(entry, "cache entry");
    check_argument(entry.dim() == 2 && entry.size(1) == tokens.size(1),
                   "cache entry must have shape [tokens, {}], got {}", tokens.size(1),
                   entry.sizes());
    entry = at::cat({entry, tokens.narrow(0, start, sequence.length)});
    start += sequence.length;
  }
}

/// Appends the keys and values of `qkv` to `cache`, and attends to all of the cache.
at::Tensor attend_with_cache(const HiddenStates& x, const QkvTensors& qkv,
                             const LayerOptions& options, KvCache& cache) {
  const SequenceLayout& sequences = x.gather.get_sequences();
  append_to_cache(qkv.k.flatten(1), sequences, cache.k);
  append_to_cache(qkv.v.flatten(1), sequences, cache.v);
  Lengths lengths{.max_seqlen = x.attention.kv ? x.attention.kv->max_seqlen : std::nullopt};
  for (const auto& [k, v] : std::views::zip(cache.k, cache.v)) {
    check_argument(k.size(0) == v.size(0),
                   "cache.v[{0}] must have the {1} tokens of cache.k[{0}], got {2}",
                   lengths.lens.size(), k.size(0), v.size(0));
    lengths.lens.push_back(k.size(0));
  }
  check_argument(!lengths.lens.empty(), "x must have a batch size >= 1 with a KV cache, got 0");
  AttentionOptions attention = x.attention;
  attention.kv = lengths;
  attention.mask.align = MaskAlignment::bottom_right;
  const at::IntArrayRef head_shape = qkv.k.sizes().slice(1);
  return attend_tokens(make_problem(sequences.batch, sequences.seq_len,
                                    std::ranges::max(lengths.lens), attention, options),
                       x.gather,
                       {qkv.q, at::cat(cache.k).unflatten(1, head_shape),
                        at::cat(cache.v).unflatten(1, head_shape)});
}

/// Applies attention, up to its output projection, to `tokens`, which have the lengths of `x`.
at::Tensor compute_heads(LayerGraph& graph, const LayerInput& input, const LayerOptions& options,
                         const HiddenStates& x, const at::Tensor& tokens, KvCache* cache) {
  if (cache != nullptr) {
    check_cache_arguments(input, options);
    return attend_with_cache(x, graph.project_qkv(tokens, tokens, ""), options, *cache);
  }
  const SequenceLayout& queries = x.gather.get_sequences();
  const bool is_cross = input.memory.defined();
  const auto [batch, kv_rows] =
      get_token_shape(is_cross ? input.memory : input.x, x.attention.layout, "memory");
  check_argument(batch == queries.batch, "memory must have the batch size of x, {}, got {}",
                 queries.batch, batch);
  const Problem problem = make_problem(batch, queries.seq_len, kv_rows, x.attention, options);
  check_argument(is_cross || has_same_spans(queries, problem.get_kv_layout()),
                 "cu_seqlens_kv must equal cu_seqlens_q without memory, got different lengths");
  const at::Tensor memory = is_cross ? TokenGather(x.attention.layout, problem.get_kv_layout())
                                           .gather_tokens(graph.add_input(input.memory, "memory"))
                                     : tokens;
  return attend_tokens(problem, x.gather, graph.project_qkv(tokens, memory, ""));
}

/// Runs a single-stream layer. `forward` maps (graph, tokens, attend) to the output tokens, where
/// attend(tokens) is `compute_heads`. `cache` is updated only on success.
template <typename Forward>
LayerResult run_layer(const LayerInput& input, const NamedTensors& weights,
                      const LayerOptions& options, KvCache* cache, const Forward& forward) {
  LayerGraph graph(weights, options, input.dout.defined());
  const HiddenStates x = read_hidden_states(graph, input, options);
  KvCache new_cache = cache != nullptr ? *cache : KvCache();
  const auto attend = [&](const at::Tensor& tokens) {
    return compute_heads(graph, input, options, x, tokens, cache != nullptr ? &new_cache : nullptr);
  };
  const at::Tensor out = x.gather.scatter_tokens(forward(graph, x.tokens, attend));
  LayerResult result = {out.detach().contiguous(), graph.compute_gradients({out}, {input.dout})};
  if (cache != nullptr) {
    *cache = std::move(new_cache);
  }
  return result;
}

HiddenStates read_joint_stream(LayerGraph& graph, const LayerInput& input,
                               const LayerOptions& options, const std::string& name) {
  check_argument(!input.memory.defined(),
                 "{}.memory must be undefined in joint attention, got a tensor", name);
  HiddenStates x = read_hidden_states(graph, input, options, name, name);
  const SequenceLayout& queries = x.gather.get_sequences();
  check_argument(!x.attention.kv ||
                     has_same_spans(queries, resolve_lengths(x.attention.layout, *x.attention.kv,
                                                             queries.batch, queries.seq_len, "kv")),
                 "{0}.cu_seqlens_kv must equal {0}.cu_seqlens_q, got different lengths", name);
  return x;
}

Problem make_joint_problem(const HiddenStates& text_states, const HiddenStates& image_states,
                           const LayerOptions& options) {
  const SequenceLayout& text = text_states.gather.get_sequences();
  const SequenceLayout& image = image_states.gather.get_sequences();
  check_argument(text.batch == image.batch && text.spans.size() == image.spans.size(),
                 "image must have the {} sequences of text, got {}", text.spans.size(),
                 image.spans.size());
  AttentionOptions attention = options.attention;
  attention.layout = text_states.attention.layout;
  attention.q = {};
  for (const auto& [text_span, image_span] : std::views::zip(text.spans, image.spans)) {
    attention.q.lens.push_back(text_span.length + image_span.length);
  }
  const int64_t seq_len = text.seq_len + image.seq_len;
  return make_problem(text.batch, seq_len, seq_len, std::move(attention), options);
}

}  // namespace

AttentionOptions make_attention_options(const LayerInput& input, const LayerOptions& options) {
  AttentionOptions attention = options.attention;
  // Hidden states have no head axis, so bhsd is stored as bshd.
  attention.layout = attention.layout == Layout::bhsd ? Layout::bshd : attention.layout;
  set_lengths(attention.q, input.cu_seqlens_q, input.max_seqlen_q, "cu_seqlens_q");
  if (!input.cu_seqlens_kv.defined() && !input.max_seqlen_kv) {
    return attention;
  }
  if (!attention.kv) {
    const bool has_q_seq_len = !input.memory.defined() ||
                               get_token_shape(input.memory, attention.layout, "memory").second ==
                                   get_token_shape(input.x, attention.layout, "x").second;
    attention.kv = has_q_seq_len ? attention.q : Lengths{.padding = attention.q.padding};
    attention.kv->max_seqlen.reset();
    if (input.cu_seqlens_kv.defined()) {
      attention.kv->lens.clear();
      attention.kv->cu_seqlens.clear();
    }
  }
  set_lengths(*attention.kv, input.cu_seqlens_kv, input.max_seqlen_kv, "cu_seqlens_kv");
  return attention;
}

LayerResult multi_head_attention(const LayerInput& input, const NamedTensors& weights,
                                 const LayerOptions& options, KvCache* cache) {
  const auto forward = [](LayerGraph& graph, const at::Tensor& x, const auto& attend) {
    return graph.apply_linear(attend(x), "out");
  };
  return run_layer(input, weights, options, cache, forward);
}

LayerResult mlp(const LayerInput& input, const NamedTensors& weights, const LayerOptions& options) {
  check_argument(!input.memory.defined(), "memory must be undefined for an MLP, got a tensor");
  const auto forward = [](LayerGraph& graph, const at::Tensor& x, const auto& /*attend*/) {
    return graph.apply_mlp(x);
  };
  return run_layer(input, weights, options, nullptr, forward);
}

LayerResult transformer_layer(const LayerInput& input, const NamedTensors& weights,
                              const LayerOptions& options, KvCache* cache) {
  const auto forward = [&](LayerGraph& graph, const at::Tensor& x, const auto& attend) {
    const int64_t hidden_size = x.size(1);
    const at::Tensor heads = attend(graph.apply_norm(x, "norm1", options.norm));
    const at::Tensor y = x.add(graph.apply_linear(heads, "out", hidden_size));
    return y.add(graph.apply_mlp(graph.apply_norm(y, "norm2", options.norm), hidden_size));
  };
  return run_layer(input, weights, options, cache, forward);
}

JointResult joint_attention(const LayerInput& text, const LayerInput& image,
                            const NamedTensors& weights, const LayerOptions& options) {
  LayerGraph graph(weights, options, text.dout.defined());
  check_argument(!has_lengths(options.attention.q) && !options.attention.kv,
                 "options.attention must leave lengths to each stream's cu_seqlens_q, got lengths");
  check_argument(text.dout.defined() == image.dout.defined(),
                 "dout must be defined for both streams or neither, got one");
  const HiddenStates text_states = read_joint_stream(graph, text, options, "text");
  const HiddenStates image_states = read_joint_stream(graph, image, options, "image");
  const Problem problem = make_joint_problem(text_states, image_states, options);

  // Each stream's spans within the joint sequences.
  SequenceLayout text_spans = problem.get_q_layout();
  SequenceLayout image_spans = problem.get_q_layout();
  for (size_t n = 0; n < text_spans.spans.size(); ++n) {
    text_spans.spans[n].length = text_states.gather.get_sequences().spans[n].length;
    image_spans.spans[n].start += text_spans.spans[n].length;
    image_spans.spans[n].length -= text_spans.spans[n].length;
  }
  const TokenGather joint_text(problem.get_options().layout, text_spans);
  const TokenGather joint_image(problem.get_options().layout, image_spans);
  const auto text_qkv = graph.project_qkv(text_states.tokens, text_states.tokens, "text.");
  const auto image_qkv = graph.project_qkv(image_states.tokens, image_states.tokens, "image.");
  const auto join_streams = [&](at::Tensor QkvTensors::* member) {
    return joint_text.scatter_tokens(text_qkv.*member)
        .add(joint_image.scatter_tokens(image_qkv.*member));
  };
  const at::Tensor heads =
      layers::apply_attention(problem, join_streams(&QkvTensors::q), join_streams(&QkvTensors::k),
                              join_streams(&QkvTensors::v))
          .flatten(-2);
  const at::Tensor text_out = text_states.gather.scatter_tokens(
      graph.apply_linear(joint_text.gather_tokens(heads), "text.out"));
  const at::Tensor image_out = image_states.gather.scatter_tokens(
      graph.apply_linear(joint_image.gather_tokens(heads), "image.out"));
  return {text_out.detach(), image_out.detach(),
          graph.compute_gradients({text_out, image_out}, {text.dout, image.dout})};
}

}  // namespace shardcheck
