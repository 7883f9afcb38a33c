// Tests the sharded layers, the layer faults and `packed_and_padded`.

#include "helpers.h"

#include <shardcheck/faults.h>
#include <shardcheck/gtest/equivalence.h>
#include <shardcheck/strategies/builtin_layers.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <ranges>
#include <set>

namespace shardcheck {
namespace {

using testing::HasSubstr;

Equivalence get_builtin_layer(const std::string& name) {
  const std::vector<Equivalence> layers = list_builtin_layers();
  return layers.at(std::ranges::find(layers, name, &Equivalence::name) - layers.begin());
}

/// Returns every `stride`-th case of the quick sweep, with a seed not used in calibration.
std::vector<Case> sample_quick_sweep(const Equivalence& layer, size_t stride) {
  return make_check_target(layer)->get_case_space().generate_sweep(Sweep::quick, /*seed=*/50) |
         std::views::stride(stride) | std::ranges::to<std::vector>();
}

TEST(ShardedLayers, PassInEveryDtypeOnOneToEightRanks) {
  for (const Equivalence& layer : list_builtin_layers()) {
    const std::vector<Case> cases = sample_quick_sweep(layer, 2);
    const Report report = check_equivalent(layer, cases);
    EXPECT_TRUE(report.ok() && report.skipped.empty() && report.notes.empty()) << report;
    EXPECT_THAT(report.not_tried, testing::ElementsAre("fp64")) << layer.name;
    std::set<int> world_sizes;
    for (const Case& c : cases) {
      world_sizes.insert(c.mesh.size());
    }
    EXPECT_EQ(world_sizes.size(), layer.meshes.empty() ? 8 : 1) << layer.name;
  }
}

TEST(ShardedLayers, CaseExceedingMemoryIsSkipped) {
  for (const char* name : {"tp-layer", "packed-layer"}) {
    EXPECT_EQ(check_equivalent(get_builtin_layer(name), {{.seq_lens = {1'000'000}}}).verdict,
              Verdict::skipped);
  }
}

TEST(LargeLayers, PassAtHiddenSize768) {
  const auto make_case = [](const Mesh& mesh, at::ScalarType dtype) {
    return Case{.seq_lens = {128, 128},
                .mesh = mesh,
                .dtype = dtype,
                .heads = 16,
                .head_dim = 48,
                .mask = {.causal = true},
                .backward = true,
                .sizes = {{"width", 768}, {"hidden", 3072}}};
  };
  EXPECT_TRUE(is_equivalent(get_builtin_layer("tp-layer"), make_case(3, at::kFloat)));
  EXPECT_TRUE(is_equivalent(get_builtin_layer("sp-layer"), make_case(8, at::kHalf)));
  EXPECT_TRUE(is_equivalent(get_builtin_layer("cp-tp-layer"),
                            make_case({{"context", 2}, {"tensor", 2}}, at::kBFloat16)));
}

/// Also run under `mpiexec`.
TEST(LayersOnAnyBackend, PassOnUpToFourRanks) {
  const Backend backend = get_mpi_world_size() > 1 ? Backend::mpi : Backend::processes;
  for (const Equivalence& layer : list_builtin_layers()) {
    std::vector<Case> cases = sample_quick_sweep(layer, 11);
    std::erase_if(cases, [](const Case& c) { return c.first_rank + c.mesh.size() > 4; });
    const Report report = check_equivalent(layer, cases, {.backend = backend});
    EXPECT_TRUE(report.ok() && report.skipped.empty()) << report;
  }
}

TEST(LayerFaults, AreDetectedInEveryDtypeWithExpectedCause) {
  for (const Fault& fault : list_faults()) {
    if (!fault.equivalence) {
      continue;
    }
    const Equivalence& layer = *fault.equivalence;
    SCOPED_TRACE(layer.name);
    const std::vector<Case> cases = sample_quick_sweep(layer, 3);
    const Report report = check_equivalent(layer, cases);
    ASSERT_EQ(report.verdict, fault.verdict) << report;
    const Failure& failure = report.failures[0];
    EXPECT_EQ(failure.cause, fault.cause) << report;
    EXPECT_EQ(failure.case_.mesh.size(), 2) << report;
    EXPECT_TRUE(check_equivalent(get_builtin_layer(fault.fixed_by), {failure.case_}).ok());

    for (const at::ScalarType dtype : layer.contract.dtypes) {
      EXPECT_TRUE(std::ranges::any_of(cases, [&](const Case& c) {
        return c.dtype == dtype && limit_used(layer, {c}, /*refinement_threshold=*/1)[0] > 1;
      })) << dtype;
    }
  }
}

/// Computes attention per sequence for packed input, and with a key mask for padded input.
at::Tensor my_attention(const LayerCall& call) {
  const auto apply_attention = [&](const at::Tensor& x, const std::optional<at::Tensor>& mask) {
    const at::Tensor qkv = at::linear(x, call.weights.at("qkv.weight"), call.weights.at("qkv.bias"))
                               .unflatten(-1, {3, call.options.heads, call.options.head_dim})
                               .permute({2, 0, 3, 1, 4});
    const at::Tensor heads = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], mask);
    return at::linear(heads.transpose(1, 2).flatten(2), call.weights.at("out.weight"),
                      call.weights.at("out.bias"));
  };
  if (call.options.attention.layout != Layout::thd) {
    return apply_attention(call.x, call.kv_mask.unsqueeze(1).unsqueeze(1));
  }
  auto sequences = call.x.tensor_split(call.cu_seqlens_q.slice(0, 1, -1).to(at::kLong));
  for (at::Tensor& x : sequences) {
    x = apply_attention(x.unsqueeze(0), {})[0];
  }
  return at::cat(sequences);
}

TEST(LayoutCheck, CorrectLayerPasses) {
  const UserLayer layer = {.name = "mine", .function = my_attention, .kind = LayerKind::attention};
  const Case ragged = {.seq_lens = {5, 1, 9}, .dtype = at::kHalf, .backward = true};
  EXPECT_TRUE(is_equivalent(packed_and_padded(layer), ragged));
}

Report check_mutated_layer(const std::function<void(LayerCall&)>& mutate, const Case& c) {
  UserLayer layer = make_packed_layer();
  layer.function = [mutate, run_correct_layer = layer.function](LayerCall call) {
    mutate(call);
    return run_correct_layer(call);
  };
  return check_equivalent(packed_and_padded(layer), {c}, {.shrink = false});
}

TEST(LayoutCheck, FailureNamesTheIncorrectLayout) {
  const Case c = {.seq_lens = {4, 2}, .mask = {.causal = true}, .rope = Rope()};
  const auto drop_padded_lengths = [](LayerCall& call) {
    if (call.q_mask.defined()) {
      call.cu_seqlens_q = call.cu_seqlens_kv = at::Tensor();
    }
  };
  EXPECT_THAT(to_text(check_mutated_layer(drop_padded_lengths, {.seq_lens = {4, 2}})),
              HasSubstr("(padded)"));

  // Both layouts give the same incorrect output, so only the reference detects the bug.
  const auto drop_mask = [](LayerCall& call) { call.options.attention.mask = {}; };
  EXPECT_EQ(check_mutated_layer(drop_mask, c).failures.at(0).cause, "ignores-mask");

  const auto detach_packed_weight = [](LayerCall& call) {
    at::Tensor& weight = call.weights["fc1.weight"];
    weight = call.q_mask.defined() ? weight : weight.detach();
  };
  const Report report =
      check_mutated_layer(detach_packed_weight, {.seq_lens = {4, 2}, .backward = true});
  EXPECT_THAT(report.failures.at(0).message,
              testing::AllOf(HasSubstr("fc1.weight.grad"), HasSubstr("(packed)")));
}

TEST(LayoutCheck, UnsupportedCaseIsSkippedWithReason) {
  UserLayer layer = make_packed_layer();
  layer.unsupported = [](const Case& c) {
    return c.dtype == at::kFloat ? std::optional("the kernel has no fp32") : std::nullopt;
  };
  const Case bf16_case = {.seq_lens = {3, 1}};
  const Case fp32_case = {.seq_lens = {3, 1}, .dtype = at::kFloat};
  const Report report = check_equivalent(packed_and_padded(layer), {bf16_case, fp32_case});
  EXPECT_EQ(report.passed, 1);
  EXPECT_THAT(report.skipped, testing::ElementsAre(testing::Pair("the kernel has no fp32", 1)));
  EXPECT_FALSE(check_equivalent(packed_and_padded(layer), {fp32_case}).ok());
}

TEST(LayoutCheck, UnsupportedCaseKeysAreRejected) {
  const auto expect_error = [](const char* name, const Case& c, const char* message) {
    EXPECT_THAT([&] { check_equivalent(get_builtin_layer(name), {c}); },
                throws_with_message(message));
  };
  expect_error("packed-layer", {.seq_lens = {3}, .mesh = 3}, "mesh must be 2");
  expect_error("packed-layer", {.seq_lens = {3}, .sinks = "random"}, "lacks 'sinks'");
  expect_error("tp-layer", {.seq_lens = {3}, .repeats = 2}, "repeats");
  expect_error("tp-mlp", {.partition = Partition::zigzag}, "context axis");
  expect_error("cp-tp-layer", {.seq_lens = {3}}, "no axis named");
  expect_error("joint-block", {.sizes = {{"rows", 0}}}, "sizes.rows");
  UserLayer layer = make_packed_layer();
  layer.contract.alibi = true;
  EXPECT_THAT([&] { packed_and_padded(layer); }, throws_with_message("supports, got 'alibi'"));
}

}  // namespace
}  // namespace shardcheck
