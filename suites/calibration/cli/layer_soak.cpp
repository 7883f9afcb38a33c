#include "subcommands.h"

#include <shardcheck/equivalence.h>
#include <shardcheck/reference/dense_mask.h>
#include <shardcheck/serialization.h>
#include <shardcheck/strategies/builtin_layers.h>
#include <shardcheck/strategies/reductions.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <print>

namespace shardcheck::calibration {
namespace {

using strategies::all_reduce;
using strategies::sum_gradient;

Equivalence make_equivalence(const char* name, std::vector<Size> sizes) {
  return {.name = name,
          .sizes = std::move(sizes),
          .contract = {.dtypes = everything().dtypes, .backward = true, .thread_safe = true}};
}

/// Returns a sum to a scalar, which may be far smaller than its terms.
Equivalence make_total_sum() {
  Equivalence equivalence = make_equivalence("total", {{"n", 1, 300}});
  equivalence.signature = [](const Case& c) {
    return Signature{{{"x", {c.sizes.at("n")}, sharded(0)}}, {{"y"}}};
  };
  equivalence.single = [](const FunctionCall& x) { return NamedTensors{{"y", x["x"].sum()}}; };
  equivalence.sharded = [](const RankCall& x) {
    return NamedTensors{{"y", all_reduce(x["x"].sum(), x.group)}};
  };
  return equivalence;
}

/// Returns a row-parallel matmul on LibTorch's 16-bit kernels, with few outputs and a long
/// reduction.
Equivalence make_row_parallel() {
  Equivalence equivalence =
      make_equivalence("row-parallel", {{"m", 1, 3}, {"k", 1, 200}, {"n", 1, 3}});
  equivalence.signature = [](const Case& c) {
    const auto& sizes = c.sizes;
    return Signature{{{"a", {sizes.at("m"), sizes.at("k")}, sharded(1)},
                      {"b", {sizes.at("k"), sizes.at("n")}, sharded(0)}},
                     {{"y"}}};
  };
  equivalence.single = [](const FunctionCall& x) {
    return NamedTensors{{"y", x["a"].mm(x["b"]).tanh()}};
  };
  equivalence.sharded = [](const RankCall& x) {
    return NamedTensors{{"y", all_reduce(x["a"].mm(x["b"]), x.group).tanh()}};
  };
  return equivalence;
}

/// Returns an unfused log-softmax over a sharded vocabulary, compared with the fused one.
Equivalence make_vocabulary_parallel() {
  Equivalence equivalence =
      make_equivalence("vocabulary-parallel", {{"tokens", 1, 6}, {"words", 2, 100}});
  equivalence.signature = [](const Case& c) {
    return Signature{{{"x", {c.sizes.at("tokens"), c.sizes.at("words")}, sharded(1)}},
                     {{"y", sharded(1)}}};
  };
  equivalence.single = [](const FunctionCall& x) {
    return NamedTensors{{"y", x["x"].log_softmax(1)}};
  };
  equivalence.sharded = [](const RankCall& x) {
    const at::Tensor sum = all_reduce(x["x"].exp().sum(1, /*keepdim=*/true), x.group);
    return NamedTensors{{"y", x["x"] - sum_gradient(sum.log(), x.group)}};
  };
  return equivalence;
}

/// A layer that uses LibTorch's fused attention in the compute dtype.
struct FusedAttentionLayer : EagerLayer {
  using EagerLayer::EagerLayer;
  at::Tensor attend(const QkvHeads& x, const AttentionOptions& attention) override {
    const Problem problem = make_problem(x.q.size(0), x.q.size(1), x.k.size(1), attention);
    return at::scaled_dot_product_attention(x.q.transpose(1, 2), x.k.transpose(1, 2),
                                            x.v.transpose(1, 2),
                                            boolean_mask(problem).to(x.q.device()))
        .transpose(1, 2);
  }
};

Equivalence make_fused_layouts() {
  UserLayer layer = make_packed_layer();
  layer.name = "fused-layouts";
  layer.function = [](const LayerCall& call) {
    return FusedAttentionLayer(call.weights, call.options).forward(LayerKind::transformer, call);
  };
  layer.contract.rope = layer.contract.gqa = layer.contract.cross = false;
  return packed_and_padded(layer);
}

}  // namespace

int run_layer_soak(uint64_t first_seed, uint64_t seed_count, const std::string& filter) {
  // An error ratio below this threshold is only an upper bound.
  constexpr double exact_ratio_threshold = 0.3;
  std::vector<Equivalence> functions = list_builtin_layers();
  // The results of these functions are tiny or subject to cancellation.
  functions.insert(functions.end(), {make_total_sum(), make_row_parallel(),
                                     make_vocabulary_parallel(), make_fused_layouts()});
  int64_t run_count = 0;
  int64_t false_positive_count = 0;
  double max_ratio = 0;
  for (const Equivalence& function : functions) {
    if (!function.name.contains(filter)) {
      continue;
    }
    const auto target = make_check_target(function);
    std::vector<Case> cases;
    for (uint64_t seed = first_seed; seed < first_seed + seed_count; ++seed) {
      cases.append_range(target->get_case_space().generate_sweep(Sweep::quick, seed));
    }
    const std::vector<double> ratios = limit_used(function, cases, exact_ratio_threshold);
    const auto largest = std::ranges::max_element(ratios);
    const auto failure_count =
        std::ranges::count_if(ratios, [](double ratio) { return ratio > 1; });
    std::println("{:<20} {:5} runs {:3} false positives, max error ratio {:.2f}: {}", function.name,
                 ratios.size(), failure_count, *largest, to_text(cases[largest - ratios.begin()]));
    run_count += std::ssize(ratios);
    false_positive_count += failure_count;
    max_ratio = std::max(max_ratio, *largest);
  }
  std::println("{} runs, {} false positives, max error ratio {:.2f}", run_count,
               false_positive_count, max_ratio);
  return false_positive_count == 0 && run_count > 0 ? 0 : 1;
}

}  // namespace shardcheck::calibration
