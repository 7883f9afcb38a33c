#include "comparison_fixture.h"

namespace shardcheck {
namespace {

/// Computes the scores, [queries, keys], of the first head of a case without RoPE.
at::Tensor compute_scores(const ComparisonFixture& fixture) {
  const at::Tensor q = fixture.inputs.q[0].select(1, 0).to(at::kDouble);
  const at::Tensor k = fixture.inputs.k[0].select(1, 0).to(at::kDouble);
  return q.matmul(k.t()) * fixture.plan.problem.get_scale();
}

TEST(Inputs, ListContainsOnlyApplicableInputs) {
  const auto list_names = [](const char* case_args, const Contract& contract = {}) {
    return list_input_names(make_plan(parse_case(case_args)), contract);
  };
  EXPECT_THAT(list_names("seq_lens=8"), ElementsAre("normal", "needle-1", "negative", "extreme"));
  EXPECT_THAT(list_names("seq_lens=300,7 rope.pairing=half", {.nan_padding = true}),
              ElementsAre("normal", "poison", "nan-padding", "needle-1", "needle-2", "negative",
                          "position", "census-1", "extreme"));
  EXPECT_THROW(ComparisonFixture("seq_lens=8", "needle-0"), std::invalid_argument);
}

TEST(Inputs, NameDeterminesKind) {
  for (const auto& [name, kind] : {std::pair{"normal", InputKind::normal},
                                   {"needle-2", InputKind::dominant_key},
                                   {"census-1", InputKind::one_hot},
                                   {"nan-padding", InputKind::nan_padding}}) {
    EXPECT_EQ(ComparisonFixture("seq_lens=8", name).inputs.kind, kind) << name;
  }
}

TEST(Inputs, NormalInputsAreStandardNormalAndSeeded) {
  const at::Tensor q = ComparisonFixture("seq_lens=500 dtype=fp64").inputs.q;
  EXPECT_NEAR(q.mean().item<double>(), 0, 0.02);
  EXPECT_NEAR(q.std().item<double>(), 1, 0.02);
  EXPECT_TRUE(q.equal(ComparisonFixture("seq_lens=500 dtype=fp64").inputs.q));
  EXPECT_FALSE(q.equal(ComparisonFixture("seq_lens=500 dtype=fp64 seed=1").inputs.q));
}

TEST(Inputs, DominantKeyInputsWeightEveryShardEdge) {
  const at::Tensor weights =
      compute_scores(ComparisonFixture("seq_lens=400 mesh=4 head_dim=64", "needle-1")).softmax(1);
  const at::Tensor max_weights = weights.amax(0);
  for (const int64_t key : {0, 99, 100, 199, 200, 299, 300, 399}) {
    EXPECT_GT(max_weights[key].item<double>(), 0.4) << key;
  }
  EXPECT_LT(max_weights.max().item<double>(), 0.9);
}

TEST(Inputs, NegativeScoresWeighLessThanOneZeroKey) {
  for (const char* case_args : {"seq_lens=300", "seq_lens=300 rope.pairing=half rope.offset=999"}) {
    EXPECT_LT(ComparisonFixture(case_args, "negative").reference.lse.max().item<double>(), -4)
        << case_args;
  }
}

TEST(Inputs, ExtremeScoresExceedExpRangeAndDifferBetweenShards) {
  const ComparisonFixture fixture("seq_lens=40", "extreme");
  EXPECT_GT(fixture.reference.lse.max().item<double>(), 100);
  EXPECT_LT(fixture.reference.lse.min().item<double>(), -100);
  const auto shards = compute_scores(fixture).chunk(2, 1);
  EXPECT_GT((shards[0].logsumexp(1) - shards[1].logsumexp(1)).abs().max().item<double>(), 100);
}

TEST(Inputs, OneHotInputsCountEveryKeyOnce) {
  const ComparisonFixture fixture("seq_lens=300 heads=2", "census-1");
  EXPECT_TRUE(fixture.inputs.v.sum({0, 2, 3}).eq(1).all().item<bool>());
  EXPECT_TRUE(
      (fixture.reference.out[0][7] * 300).allclose(fixture.inputs.v[0].to(at::kDouble).sum(0)));
}

TEST(Inputs, PoisonAndNanAffectOnlyPadding) {
  const ComparisonFixture poison("seq_lens=5,2 backward=true", "poison");
  EXPECT_EQ(poison.inputs.v[1].slice(0, 2).abs().min().item<double>(), 256);
  EXPECT_LT(poison.reference.out.abs().max().item<double>(), 6);
  EXPECT_EQ(poison.inputs.dout[1].slice(0, 2).abs().max().item<double>(), 0);

  const ComparisonFixture nan("seq_lens=5,2 backward=true", "nan-padding");
  EXPECT_TRUE(nan.inputs.v[1].slice(0, 2).isnan().all().item<bool>());
  EXPECT_TRUE(std::isnan(nan.inputs.k_padding_value));
  EXPECT_EQ(nan.get_message(), "");
}

}  // namespace
}  // namespace shardcheck
