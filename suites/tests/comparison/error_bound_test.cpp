#include "comparison_fixture.h"

#include <shardcheck/calibration/rounding_variants.h>
#include <shardcheck/calibration/soak.h>
#include <shardcheck/internal/error_bound.h>

#include <tuple>

namespace shardcheck {
namespace {

ErrorBound make_bound(const ComparisonFixture& fixture, const Precision& precision = {},
                      int world_size = 1) {
  const GlobalInputs& x = fixture.inputs;
  return {fixture.plan.problem,
          {x.q, x.k, x.v, x.dout},
          fixture.reference,
          {.dtype = fixture.plan.case_.dtype, .precision = precision, .world_size = world_size}};
}

// The comparison accepts a row at the first level that it passes, so no level may exceed the next.
TEST(ErrorBound, SigmaIsMonotonicInEstimateLevel) {
  const std::string case_args = "seq_lens=40 heads=2 kv_heads=1 mask.causal=true backward=true ";
  for (const auto& [extra_args, input_name] : {std::pair{"rope.pairing=half", "normal"},
                                               {"rope.pairing=half", "needle-1"},
                                               {"rope.pairing=half", "negative"},
                                               {"rope.pairing=half", "extreme"},
                                               {"dtype=fp32", "negative"},
                                               {"dtype=fp32 sinks=random", "extreme"},
                                               {"dtype=fp64", "extreme"}}) {
    const ComparisonFixture fixture(case_args + extra_args, input_name);
    ErrorBound bound = make_bound(fixture);
    const AttentionResult& reference = fixture.reference;
    for (int64_t token = 0; token < 40; ++token) {
      SCOPED_TRACE(testing::Message() << input_name << ", token " << token);
      const auto lse = reference.lse[0][0][token].item<double>();
      for (const auto& [output_kind, tensor] : {std::pair{OutputKind::out, reference.out},
                                                {OutputKind::dq, reference.dq},
                                                {OutputKind::dk, reference.dk},
                                                {OutputKind::dv, reference.dv}}) {
        const auto squared_norm = tensor[0][token][0].square().sum().item<double>();
        const SigmaFloor sigma_floor = bound.get_sigma_floor(output_kind, 0, token);
        const double floor =
            std::sqrt((sigma_floor.relative + sigma_floor.per_lse * lse * lse) * squared_norm);
        const double quick =
            bound.compute_sigma(output_kind, {0, token, 0}, ErrorBound::EstimateLevel::quick);
        EXPECT_LE(floor, quick);
        EXPECT_LE(quick, bound.compute_sigma(output_kind, {0, token, 0}));
      }
      EXPECT_LE(bound.get_lse_sigma_floor(0, token, lse),
                bound.compute_sigma(OutputKind::lse, {0, token, 0}));
    }
  }
}

TEST(ErrorBound, CacheEvictionDoesNotChangeSigma) {
  const ComparisonFixture fixture(
      "seq_lens=3 kv_lens=40 heads=2 kv_heads=1 rope.pairing=half backward=true "
      "mask.align=top_left");
  // Repeat the sequence until the heads no longer fit in the cache.
  constexpr int64_t batch_size = 60'000;
  const auto repeat_batch = [&](const at::Tensor& x) {
    std::vector<int64_t> sizes = x.sizes().vec();
    sizes[0] = batch_size;
    return x.expand(sizes);
  };
  const GlobalInputs& x = fixture.inputs;
  const AttentionInputs inputs = {repeat_batch(x.q), repeat_batch(x.k), repeat_batch(x.v),
                                  repeat_batch(x.dout)};
  const Problem problem(attention_shape(Layout::bshd, inputs.q, inputs.k, inputs.v),
                        {.mask = fixture.plan.case_.mask, .rope = fixture.plan.case_.rope});
  ErrorBound evicting_bound(
      problem, inputs,
      {.out = repeat_batch(fixture.reference.out), .lse = repeat_batch(fixture.reference.lse)}, {});
  ErrorBound caching_bound = make_bound(fixture);
  EXPECT_EQ(caching_bound.get_cache_group(OutputKind::out, {0, 2, 1}), 0);
  EXPECT_EQ(evicting_bound.get_cache_group(OutputKind::out, {7, 2, 1}), 7);
  for (const OutputKind output_kind :
       {OutputKind::out, OutputKind::dq, OutputKind::dk, OutputKind::dv}) {
    for (const int64_t sequence : {0, 7, 0}) {
      EXPECT_EQ(evicting_bound.compute_sigma(output_kind, {sequence, 2, 0}),
                caching_bound.compute_sigma(output_kind, {0, 2, 0}));
    }
  }
}

TEST(ErrorBound, SigmaIsSmallMultipleOfUnitRoundoff) {
  for (const std::string dtype : {"bf16", "fp16", "fp32", "fp64"}) {
    const ComparisonFixture fixture("seq_lens=64 dtype=" + dtype);
    const double roundoff_multiple = make_bound(fixture).compute_sigma(OutputKind::out, {0, 5, 1}) /
                                     fixture.reference.out[0][5][1].norm().item<double>() /
                                     get_unit_roundoff(fixture.plan.case_.dtype);
    EXPECT_GT(roundoff_multiple, 2) << dtype;
    EXPECT_LT(roundoff_multiple, dtype == "fp64" ? 100 : dtype == "fp32" ? 50 : 10) << dtype;
  }
}

TEST(ErrorBound, SigmaShrinksWithDeclaredProfileAndGrowsWithWorldSize) {
  const ComparisonFixture fixture("seq_lens=64");
  const auto compute_sigma = [&](const Precision& precision, int world_size) {
    return make_bound(fixture, precision, world_size).compute_sigma(OutputKind::out, {0, 5, 1});
  };
  EXPECT_LT(compute_sigma(fp32_sums, 8), 0.7 * compute_sigma({}, 8));
  EXPECT_GT(compute_sigma({}, 32), 1.3 * compute_sigma({}, 8));
  EXPECT_NEAR(compute_sigma(fp32_sums, 32) / compute_sigma(fp32_sums, 8), 1, 1e-6);
}

TEST(ErrorBound, InvalidArgumentsThrow) {
  const ComparisonFixture fixture("seq_lens=4");
  EXPECT_THROW(make_bound(fixture).compute_sigma(OutputKind::dq, {}), std::invalid_argument);
  EXPECT_THROW(make_bound(fixture, {.narrow_sums = -1}), std::invalid_argument);
  EXPECT_THROW(get_unit_roundoff(at::kInt), std::invalid_argument);
}

TEST(FalsePositives, SeededSoakHasNone) {
  int64_t run_count = 0;
  calibration::run_soak({.seed = 7, .run_count = 2500, .max_pair_count = 1e5},
                        [&](const calibration::SoakRun& run) {
                          ++run_count;
                          EXPECT_EQ(run.mismatch_message, "") << run.description;
                        });
  EXPECT_EQ(run_count, 2500);
}

// Each case needs a term of the bound that N(0, 1) inputs do not.
TEST(FalsePositives, CorrelatedRoundingErrorsStayWithinTolerance) {
  for (const auto& [name, input_name, case_args] : {
           // The sink has nearly all the weight, and is applied to the final output.
           std::tuple{"eager", "negative",
                      "seq_lens=115 dtype=fp64 heads=1 head_dim=1 alibi=standard sinks=random "
                      "seed=558671808"},
           // With a sink, the output and the LSE come from scores that round differently.
           {"libtorch-math", "extreme",
            "seq_lens=34,34,34 mesh=8 layout=bhsd dtype=fp32 heads=2 head_dim=24 mask.window=2,12 "
            "rope.pairing=interleaved rope.scaling=yarn rope.factor=4 rope.original_length=64 "
            "sinks=random seed=1322463277"},
           // A merge rescales dout, and a single query leaves nothing to average over.
           {"ring-eager", "normal",
            "seq_lens=1 kv_lens=561 mesh=8 heads=2 head_dim=4 scale=0.3 mask.align=bottom_right "
            "rope.pairing=half rope.theta=1000000 rope.scaling=llama3 rope.factor=40 sinks=random "
            "seed=998249326"},
           // Low-precision merges rescale dout at every step, and the terms of dP cancel.
           {"ring-eager-narrow", "normal",
            "seq_lens=2 kv_lens=456 mesh=8 partition=zigzag dtype=fp16 heads=2 head_dim=8 "
            "mask.causal=true mask.align=bottom_right seed=607307681"},
           // The terms of delta underflow inside the softmax.
           {"naive", "negative",
            "seq_lens=358 dtype=fp16 heads=8 kv_heads=1 head_dim=3 mask.causal=true "
            "mask.window=199,-1 bias=random:1h1k sinks=random seed=2441784100"},
           // Terms cancel in token order, but accumulate on each rank.
           {"ring-narrow", "alternating", "seq_lens=512 mesh=2 partition=striped heads=1"},
           // Alternating terms accumulate in the lanes of a vectorized sum.
           {"libtorch-flash", "alternating",
            "seq_lens=514 dtype=fp32 heads=1 head_dim=1 seed=2229028792"},
           {"ring", "alternating",
            "seq_lens=319 mesh=1 dtype=fp32 heads=1 head_dim=1 seed=71842627"},
           // At position 0, every channel has the same rounding of YaRN's amplitude.
           {"ring", "self",
            "seq_lens=133 mesh=4 dtype=fp16 heads=1 head_dim=128 mask.causal=true "
            "mask.window=40,-1 rope.pairing=interleaved rope.offset=-40 rope.scaling=yarn "
            "rope.factor=40 seed=3811284269 key_mask=random sinks=random"},
           // Each head's subnormal contribution to dV is rounded before the heads are summed.
           {"eager", "tiny",
            "seq_lens=7 kv_lens=519 mesh=3 dtype=fp16 heads=16 kv_heads=2 head_dim=1 "
            "seed=2632836943"},
           // Identical tokens have identical rounding errors.
           {"eager", "repeated", "seq_lens=600 heads=1"},
       }) {
    const calibration::RoundingVariant variant = calibration::find_variant(name);
    const ShardingPlan plan = make_plan(parse_case(std::string(case_args) + " backward=true"));
    const Contract contract = {.precision = calibration::get_declared_precision(variant, plan)};
    const GlobalInputs inputs = calibration::make_soak_inputs(plan, input_name);
    const ErrorRatios ratios = compute_error_ratios(
        plan, contract, inputs, compute_reference(plan, inputs),
        split_output(plan, calibration::compute_attention(variant, plan, inputs)));
    EXPECT_GT(ratios.row, 0.01) << case_args;
    EXPECT_LT(ratios.row, 0.8) << case_args;
  }
}

}  // namespace
}  // namespace shardcheck
