// Tests of the reference layers against EagerLayer, explicit formulas and finite differences.

#include <shardcheck/internal/layer_specs.h>

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <gmock/gmock.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/graph_task.h>

#include <cmath>
#include <numbers>

namespace shardcheck {
namespace {

constexpr int64_t hidden_size = 10;
const LayerShape transformer_shape = {LayerKind::transformer, hidden_size, 9};
const LayerShape qk_norm_shape = {LayerKind::transformer, hidden_size, 9, true};

at::Tensor make_normal(at::IntArrayRef shape) {
  return at::randn(shape, at::kDouble);
}

at::Tensor make_cu_seqlens(const std::vector<int64_t>& values) {
  return to_index_tensor(values).to(at::kInt);
}

NamedTensors make_weights(const LayerShape& shape, const LayerOptions& options,
                          const std::string& prefix = "") {
  NamedTensors weights;
  for (const InputSpec& spec : make_weight_specs(shape, options, prefix)) {
    weights[spec.name] = (make_normal(spec.shape) * spec.scale + spec.mean).requires_grad_();
  }
  return weights;
}

bool is_allclose(const at::Tensor& actual, const at::Tensor& expected) {
  return actual.sizes() == expected.sizes() && actual.allclose(expected, 0, 1e-10);
}

void expect_gradients(const NamedTensors& grads, const NamedTensors& leaves,
                      const at::Tensor& loss) {
  EXPECT_EQ(grads.size(), leaves.size());
  for (const auto& [name, leaf] : leaves) {
    const at::Tensor grad = torch::autograd::grad({loss}, {leaf}, {}, /*retain_graph=*/true)[0];
    EXPECT_TRUE(is_allclose(grads.at(name), grad)) << name;
  }
}

LayerResult run_layer(LayerKind kind, const LayerInput& input, const NamedTensors& weights,
                      const LayerOptions& options) {
  return kind == LayerKind::mlp         ? mlp(input, weights, options)
         : kind == LayerKind::attention ? multi_head_attention(input, weights, options)
                                        : transformer_layer(input, weights, options);
}

/// `is_valid` broadcasts to the output, and is 0 on padding.
void expect_matches_eager_layer(const LayerShape& shape, const LayerOptions& options,
                                LayerInput input, const at::Tensor& is_valid = at::ones({})) {
  NamedTensors leaves = make_weights(shape, options);
  input.dout = make_normal(input.x.sizes());
  const LayerResult result = run_layer(shape.kind, input, leaves, options);
  EagerLayer eager_layer(leaves, options);
  leaves["x"] = input.x.requires_grad_();
  if (input.memory.defined()) {
    leaves["memory"] = input.memory.requires_grad_();
  }
  const at::Tensor out = eager_layer.forward(shape.kind, input) * is_valid;
  EXPECT_TRUE(is_allclose(result.out, out));
  expect_gradients(result.grads, leaves, (out * input.dout).sum());
}

TEST(ReferenceLayers, MatchEagerLayerWithEveryOption) {
  at::manual_seed(0);
  for (int n = 0; n < 96; ++n) {
    SCOPED_TRACE(n);
    const auto get_bit = [&](int bit_index) { return (n * 37 >> bit_index & 1) != 0; };
    const LayerShape shape = {static_cast<LayerKind>(n % 3), hidden_size, 13, get_bit(0),
                              get_bit(1)};
    LayerOptions options = {
        .heads = 6,
        .kv_heads = get_bit(2) ? 2 : 0,
        .head_dim = 4,
        .attention = {.layout = static_cast<Layout>(n / 3 % 4),
                      .mask = {.causal = get_bit(3), .align = MaskAlignment::bottom_right}},
        .norm = get_bit(4) ? Norm::rms : Norm::layer,
        .activation = static_cast<Activation>(n / 12 % 4)};
    if (get_bit(5)) {
      options.attention.rope = Rope{get_bit(6) ? RopePairing::half : RopePairing::interleaved};
    }
    const auto to_layout = [&](const at::Tensor& x) {
      const Layout layout = options.attention.layout;
      return layout == Layout::sbhd  ? x.transpose(0, 1)
             : layout == Layout::thd ? x.flatten(0, 1)
                                     : x;
    };
    // With thd, the same lengths occupy the first tokens.
    LayerInput input = {.x = to_layout(make_normal({3, 5, hidden_size})),
                        .cu_seqlens_q = make_cu_seqlens({0, 5, 5, 8})};
    const at::Tensor is_valid = options.attention.layout == Layout::thd
                                    ? at::arange(15).lt(8).view({3, 5})
                                    : at::arange(5).lt(to_index_tensor({5, 0, 3}).unsqueeze(1));
    if (shape.kind != LayerKind::mlp && n >= 48) {
      input.memory = to_layout(make_normal({3, 7, hidden_size}));
      input.cu_seqlens_kv = make_cu_seqlens({0, 2, 9, 15});
    }
    expect_matches_eager_layer(shape, options, input, to_layout(is_valid.unsqueeze(-1)));
  }
}

TEST(ReferenceLayers, MatchEagerLayerAtLargeOddSizes) {
  expect_matches_eager_layer({LayerKind::transformer, 131, 403}, {.heads = 3, .head_dim = 22},
                             {.x = make_normal({2, 137, 131})});
}

TEST(ReferenceLayers, MatchLibTorchLayerNormAndSdpa) {
  const LayerOptions options = {.heads = 2, .head_dim = 5, .attention = {.mask = {.causal = true}}};
  NamedTensors weights = make_weights({LayerKind::transformer, hidden_size, 7}, options);
  const at::Tensor x = make_normal({2, 6, hidden_size}).requires_grad_();
  const at::Tensor dout = make_normal(x.sizes());
  const LayerResult result = transformer_layer({.x = x, .dout = dout}, weights, options);

  const auto apply_linear = [&](const at::Tensor& t, const std::string& name) {
    return at::linear(t, weights[name + ".weight"], weights[name + ".bias"]);
  };
  const auto apply_norm = [&](const at::Tensor& t, const std::string& name) {
    return at::layer_norm(t, {hidden_size}, weights[name + ".weight"], weights[name + ".bias"]);
  };
  const at::Tensor qkv =
      apply_linear(apply_norm(x, "norm1"), "qkv").view({2, 6, 3, 2, 5}).permute({2, 0, 3, 1, 4});
  const at::Tensor heads = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, true);
  at::Tensor y = x + apply_linear(heads.transpose(1, 2).flatten(2), "out");
  y = y + apply_linear(at::gelu(apply_linear(apply_norm(y, "norm2"), "fc1")), "fc2");
  EXPECT_TRUE(is_allclose(result.out, y));
  weights["x"] = x;
  expect_gradients(result.grads, weights, (y * dout).sum());
}

TEST(ReferenceLayers, SeparateProjectionsMatchFusedQkv) {
  const LayerOptions options = {.heads = 4, .kv_heads = 2, .head_dim = 3};
  const NamedTensors fused = make_weights({LayerKind::attention, hidden_size}, options);
  NamedTensors separate = fused;
  for (const std::string suffix : {".weight", ".bias"}) {
    const auto chunks = separate.extract("qkv" + suffix).mapped().split_with_sizes({12, 6, 6});
    separate.insert(
        {{"q" + suffix, chunks[0]}, {"k" + suffix, chunks[1]}, {"v" + suffix, chunks[2]}});
  }
  const LayerInput input = {.x = make_normal({1, 4, hidden_size}),
                            .dout = make_normal({1, 4, hidden_size})};
  const LayerResult fused_result = multi_head_attention(input, fused, options);
  const LayerResult split_result = multi_head_attention(input, separate, options);
  EXPECT_TRUE(is_allclose(fused_result.out, split_result.out));
  EXPECT_TRUE(is_allclose(fused_result.grads.at("qkv.weight").slice(0, 12, 18),
                          split_result.grads.at("k.weight")));
}

TEST(ReferenceLayers, PackedMatchesNanPaddedAndUnbatched) {
  LayerOptions options = {.attention = {.mask = {.causal = true}, .rope = Rope()}};
  const NamedTensors weights = make_weights(qk_norm_shape, options);
  const at::Tensor cu_seqlens = make_cu_seqlens({0, 3, 10, 11});
  const at::Tensor tokens = make_normal({11, hidden_size});
  const at::Tensor dout = make_normal({11, hidden_size});
  const at::Tensor unbatched =
      transformer_layer({tokens.slice(0, 3, 10).unsqueeze(0)}, weights, options).out[0];

  options.attention.layout = Layout::thd;
  const LayerResult packed = transformer_layer(
      {.x = tokens, .cu_seqlens_q = cu_seqlens, .max_seqlen_q = 7, .dout = dout}, weights, options);
  EXPECT_TRUE(is_allclose(packed.out.slice(0, 3, 10), unbatched));

  for (const PaddingSide side : {PaddingSide::right, PaddingSide::left}) {
    options.attention.layout = Layout::bshd;
    options.attention.q.padding = side;
    const at::Tensor is_valid = make_token_mask(
        resolve_lengths(Layout::bshd, {.lens = {3, 7, 1}, .padding = side}, 3, 8, "q"));
    const auto pad_with_nan = [&](const at::Tensor& x) {
      return at::full({3, 8, hidden_size}, NAN, at::kDouble).index_put({is_valid}, x);
    };
    const LayerResult result = transformer_layer({.x = pad_with_nan(tokens),
                                                  .cu_seqlens_q = cu_seqlens,
                                                  .cu_seqlens_kv = cu_seqlens,
                                                  .max_seqlen_kv = 7,
                                                  .dout = pad_with_nan(dout)},
                                                 weights, options);
    EXPECT_TRUE(is_allclose(result.out, pad_with_nan(packed.out).nan_to_num()));
    for (const auto& [name, grad] : packed.grads) {
      EXPECT_TRUE(
          is_allclose(result.grads.at(name), name == "x" ? pad_with_nan(grad).nan_to_num() : grad))
          << name;
    }
  }
}

TEST(ReferenceLayers, KvCacheDecodingMatchesTheFullSequence) {
  LayerOptions options = {.kv_heads = 2, .attention = {.mask = {.causal = true}, .rope = Rope()}};
  const NamedTensors weights = make_weights(qk_norm_shape, options);
  const at::Tensor x = make_normal({2, 8, hidden_size});
  const at::Tensor full_out = transformer_layer({x}, weights, options).out;
  for (const Layout layout : {Layout::bshd, Layout::sbhd, Layout::bhsd}) {
    options.attention.layout = layout;
    const auto to_layout = [&](const at::Tensor& t) {
      return layout == Layout::sbhd ? t.transpose(0, 1) : t;
    };
    // Prompts of 5 and 2 tokens, then one token at a time.
    KvCache cache;
    const LayerInput prompts = {.x = to_layout(x.slice(1, 0, 5)),
                                .cu_seqlens_q = make_cu_seqlens({0, 5, 7})};
    const at::Tensor prefill_out =
        to_layout(transformer_layer(prompts, weights, options, &cache).out);
    EXPECT_TRUE(is_allclose(prefill_out[1].slice(0, 0, 2), full_out[1].slice(0, 0, 2)));
    for (int64_t step = 0; step < 3; ++step) {
      const auto select_step = [&](const at::Tensor& t) {
        return to_layout(at::stack({t[0][5 + step], t[1][2 + step]}).unsqueeze(1));
      };
      EXPECT_TRUE(is_allclose(transformer_layer({select_step(x)}, weights, options, &cache).out,
                              select_step(full_out)));
    }
    EXPECT_EQ(cache.k[1].size(0), 5);
  }
}

TEST(ReferenceLayers, JointAttentionMatchesEagerLayerPackedAndPadded) {
  LayerOptions options = {.heads = 3, .head_dim = 8, .attention = {.rope = Rope()}};
  const LayerShape shape = {
      .kind = LayerKind::attention, .hidden_size = hidden_size, .qk_norm = true};
  NamedTensors leaves = make_weights(shape, options, "text.");
  leaves.merge(make_weights(shape, options, "image."));
  const NamedTensors weights = leaves;
  const at::Tensor text = leaves["text"] = make_normal({2, 4, hidden_size}).requires_grad_();
  const at::Tensor image = leaves["image"] = make_normal({2, 6, hidden_size}).requires_grad_();
  const at::Tensor dtext = make_normal(text.sizes());
  const at::Tensor dimage = make_normal(image.sizes());
  const at::Tensor cu_text = make_cu_seqlens({0, 4, 5});
  const JointResult padded = joint_attention({.x = text, .cu_seqlens_q = cu_text, .dout = dtext},
                                             {.x = image, .dout = dimage}, weights, options);

  at::Tensor loss = at::zeros({}, at::kDouble);
  for (const auto& [b, length] : {std::pair(0, 4), {1, 1}}) {
    const auto [text_out, image_out] =
        EagerLayer(weights, options)
            .apply_joint_attention(text[b].slice(0, 0, length).unsqueeze(0), image[b].unsqueeze(0));
    EXPECT_TRUE(is_allclose(padded.text[b].slice(0, 0, length), text_out[0]));
    EXPECT_TRUE(is_allclose(padded.image[b], image_out[0]));
    loss = loss + (text_out * dtext[b].slice(0, 0, length)).sum() + (image_out * dimage[b]).sum();
  }
  expect_gradients(padded.grads, leaves, loss);

  options.attention.layout = Layout::thd;
  const auto pack_text = [](const at::Tensor& x) { return x.flatten(0, 1).slice(0, 0, 5); };
  const JointResult packed =
      joint_attention({.x = pack_text(text), .cu_seqlens_q = cu_text, .dout = pack_text(dtext)},
                      {.x = image.flatten(0, 1),
                       .cu_seqlens_q = make_cu_seqlens({0, 6, 12}),
                       .dout = dimage.flatten(0, 1)},
                      weights, options);
  EXPECT_TRUE(is_allclose(packed.text, pack_text(padded.text)));
  EXPECT_TRUE(is_allclose(packed.image, padded.image.flatten(0, 1)));
  EXPECT_TRUE(is_allclose(packed.grads.at("text.qkv.weight"), padded.grads.at("text.qkv.weight")));
}

TEST(ReferenceLayers, EmptySequenceGivesZeroGradients) {
  const NamedTensors weights = make_weights(transformer_shape, {});
  const at::Tensor x = make_normal({1, 2, hidden_size});
  const LayerResult result =
      transformer_layer({.x = x, .cu_seqlens_q = make_cu_seqlens({0, 0}), .dout = x}, weights, {});
  for (const auto& [name, grad] : result.grads) {
    EXPECT_FALSE(grad.any().item<bool>()) << name;
  }
  EXPECT_EQ(result.grads.size(), weights.size() + 1);
}

TEST(ReferenceLayers, GradientsMatchFiniteDifferences) {
  at::manual_seed(0);
  for (int n = 0; n < 8; ++n) {
    const LayerOptions options = {.kv_heads = 2,
                                  .head_dim = 4,
                                  .attention = {.rope = Rope()},
                                  .norm = static_cast<Norm>(n / 4),
                                  .activation = static_cast<Activation>(n % 4)};
    const NamedTensors weights = make_weights(qk_norm_shape, options);
    const LayerInput input = {
        .x = make_normal({2, 3, hidden_size}),
        .memory = n % 2 == 0 ? make_normal({2, 3, hidden_size}) : at::Tensor(),
        .cu_seqlens_q = make_cu_seqlens({0, 3, 5}),
        .dout = make_normal({2, 3, hidden_size})};
    for (const auto& [name, grad] : transformer_layer(input, weights, options).grads) {
      const at::Tensor direction = at::randn_like(grad);
      const auto compute_loss = [&](double step) {
        LayerInput perturbed_input = input;
        NamedTensors perturbed_weights = weights;
        at::Tensor& value = name == "x"        ? perturbed_input.x
                            : name == "memory" ? perturbed_input.memory
                                               : perturbed_weights.at(name);
        value = value + step * direction;
        const at::Tensor out = transformer_layer(perturbed_input, perturbed_weights, options).out;
        return (out * input.dout).sum().item<double>();
      };
      EXPECT_NEAR((grad * direction).sum().item<double>(),
                  (compute_loss(1e-6) - compute_loss(-1e-6)) / 2e-6, 1e-6)
          << name << ", configuration " << n;
    }
  }
}

TEST(ReferenceLayers, ActivationsMatchTheirFormulas) {
  const at::Tensor x = at::linspace(-6, 6, 25, at::kDouble).view({1, -1, 1});
  const at::Tensor one = at::ones({1, 1});
  const at::Tensor tanh = (std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)).tanh();
  for (const auto& [activation, expected] :
       {std::pair{Activation::gelu, x * (1 + (x / std::numbers::sqrt2).erf()) / 2},
        {Activation::gelu_tanh, x * (1 + tanh) / 2},
        {Activation::relu, (x + x.abs()) / 2},
        {Activation::silu, x / (1 + (-x).exp())}}) {
    EXPECT_TRUE(is_allclose(
        mlp({x}, {{"fc1.weight", one}, {"fc2.weight", one}}, {.activation = activation}).out,
        expected));
  }
}

TEST(ReferenceLayers, ResultsAreIndependentOfInputDtypeAndAutogradState) {
  NamedTensors weights = make_weights(transformer_shape, {});
  const at::Tensor x = make_normal({2, 3, hidden_size}).to(at::kBFloat16).to(at::kDouble);
  const LayerResult expected = transformer_layer({.x = x, .dout = x}, weights, {});
  const auto expect_same_result = [&](const at::Tensor& input) {
    const LayerResult actual = transformer_layer({.x = input, .dout = input}, weights, {});
    EXPECT_TRUE(is_allclose(actual.out, expected.out) && !actual.out.requires_grad());
    for (const auto& [name, grad] : expected.grads) {
      EXPECT_TRUE(is_allclose(actual.grads.at(name), grad) && !grad.requires_grad()) << name;
    }
  };
  expect_same_result(x.to(at::kBFloat16));
  {
    const at::NoGradGuard no_grad;
    expect_same_result(x);
    EXPECT_FALSE(at::GradMode::is_enabled());
  }
  {
    const c10::InferenceMode inference_mode;
    expect_same_result(x.clone());
  }
  // Called from a hook, inside the caller's backward pass.
  const at::Tensor leaf = at::ones({}).requires_grad_();
  const at::Tensor loss = 2 * leaf;
  loss.register_hook([&](const at::Tensor& /*grad*/) { expect_same_result(x); });
  torch::autograd::grad({loss}, {leaf});

  EXPECT_FALSE(x.requires_grad());
  for (const auto& [name, weight] : weights) {
    EXPECT_TRUE(weight.requires_grad() && !weight.grad().defined()) << name;
  }
}

// With a GPU visible, the engine would initialize CUDA, which breaks ranks that are forked later.
TEST(ReferenceLayers, BackwardRunsWithoutTheAutogradEngine) {
  static std::vector<int> graph_task_ids;
  const auto record_id = [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> {
    graph_task_ids.push_back(torch::autograd::get_current_graph_task_id());
    return nullptr;
  };
  const at::CallbackHandle callback = at::addThreadLocalCallback(
      at::RecordFunctionCallback(record_id).scopes({at::RecordScope::BACKWARD_FUNCTION}));
  const at::Tensor x = make_normal({1, 2, hidden_size});
  transformer_layer({.x = x, .dout = x}, make_weights(transformer_shape, {}), {});
  at::removeCallback(callback);
  EXPECT_THAT(graph_task_ids, testing::AllOf(testing::Not(testing::IsEmpty()), testing::Each(-1)));
}

TEST(ReferenceLayers, InvalidArgumentsThrow) {
  const NamedTensors weights = make_weights({LayerKind::attention, hidden_size}, {});
  const at::Tensor x = make_normal({2, 3, hidden_size});
  KvCache cache;
  const auto expect_error = [&](const std::string& message, const LayerInput& input,
                                const LayerOptions& options = {}, NamedTensors overrides = {},
                                KvCache* kv_cache = nullptr) {
    overrides.insert_range(weights);
    EXPECT_THAT([&] { multi_head_attention(input, overrides, options, kv_cache); },
                testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(message)));
  };
  const LayerOptions thd = {.attention = {.layout = Layout::thd}};
  expect_error("layout must be bshd, sbhd or bhsd with a KV cache", {x[0]}, thd, {}, &cache);
  expect_error("dout must be undefined with a KV cache", {.x = x, .dout = x}, {}, {}, &cache);
  expect_error("got out.bais", {x}, {}, {{"out.bais", x}}, &cache);
  EXPECT_TRUE(cache.k.empty());
  expect_error("x must have shape [tokens, hidden_size]", {x}, thd);
  expect_error("qkv.weight must have shape [144, 10], got [192, 10]", {x}, {.heads = 3});
  expect_error("kv_heads must divide heads = 4, got 3", {x}, {.kv_heads = 3});
  expect_error("weights must contain out.weight", {x}, {}, {{"out.weight", {}}});
  expect_error("dout must have the output's shape [2, 3, 10], got [3, 10]", {.x = x, .dout = x[0]});
  expect_error("q.max_seqlen must be >= 3", {.x = x, .max_seqlen_q = 2});
  expect_error("kv.max_seqlen must be >= 3", {.x = x, .max_seqlen_kv = 2});
  expect_error("1-D integer tensor", {.x = x, .cu_seqlens_q = at::zeros({3})});
  expect_error("must equal cu_seqlens_q", {.x = x, .cu_seqlens_kv = make_cu_seqlens({0, 3, 4})});
  expect_error("memory must have the batch size of x, 2, got 1", {x, x.slice(0, 1)});
}

}  // namespace
}  // namespace shardcheck
