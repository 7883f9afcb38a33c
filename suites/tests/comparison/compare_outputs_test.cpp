#include "comparison_fixture.h"

#include <numbers>

namespace shardcheck {
namespace {

TEST(CompareOutputs, OneWrongRowReportsTensorRankTokenAndHead) {
  for (const auto& [output_kind, tensor] : {std::pair{OutputKind::out, &Output::out},
                                            {OutputKind::dq, &Output::dq},
                                            {OutputKind::dk, &Output::dk},
                                            {OutputKind::dv, &Output::dv}}) {
    ComparisonFixture fixture("seq_lens=12 mesh=3 partition=zigzag backward=true");
    ASSERT_EQ(fixture.get_message(), "");
    (fixture.rank_outputs[1].*tensor)[0][2][3].mul_(1.5);  // Rank 1 owns tokens 2, 3, 8 and 9.
    const OutputMismatch mismatch = fixture.find_mismatch().value();
    EXPECT_EQ(mismatch.output_kind, output_kind);
    EXPECT_THAT(mismatch.ranks, ElementsAre(1));
    EXPECT_THAT(mismatch.tokens, ElementsAre(8));
    EXPECT_THAT(mismatch.heads, ElementsAre(3));
    EXPECT_THAT(mismatch.message, HasSubstr("x the tolerance on rank 1 (token 8; head 3)."));
  }
}

TEST(CompareOutputs, OneNonFiniteValueFailsOnEveryInput) {
  const std::string case_args = "seq_lens=40 backward=true";
  for (const std::string& input_name : list_input_names(make_plan(parse_case(case_args)), {})) {
    for (const auto tensor : {&Output::out, &Output::lse, &Output::dq, &Output::dk, &Output::dv}) {
      for (const double value : {NAN, INFINITY}) {
        ComparisonFixture fixture(case_args, input_name);
        (fixture.rank_outputs[1].*tensor).view(-1)[21].fill_(value);
        EXPECT_TRUE(fixture.find_mismatch()) << input_name;
      }
    }
  }
}

TEST(CompareOutputs, SmallErrorInEveryRowExceedsRmsTolerance) {
  ComparisonFixture fixture("seq_lens=200");
  for (Output& output : fixture.rank_outputs) {
    output.out.mul_(1.02);
  }
  EXPECT_THAT(fixture.get_message(), HasSubstr("out RMS error is"));
}

TEST(CompareOutputs, RoundingToCoarserDtypeFails) {
  for (const auto& [dtype, coarser_dtype] :
       {std::pair{"fp16", at::kBFloat16}, {"fp32", at::kHalf}, {"fp64", at::kFloat}}) {
    ComparisonFixture fixture(std::string("seq_lens=200 dtype=") + dtype);
    for (Output& output : fixture.rank_outputs) {
      output.out.copy_(output.out.to(coarser_dtype));
    }
    EXPECT_TRUE(fixture.find_mismatch()) << dtype;
  }
}

TEST(CompareOutputs, MalformedOrMissingOutputFails) {
  const auto expect_mismatch = [](MismatchKind expected_kind, auto corrupt) {
    ComparisonFixture fixture("seq_lens=5 backward=true");
    corrupt(fixture.rank_outputs[1]);
    EXPECT_EQ(fixture.find_mismatch().value().kind, expected_kind) << fixture.get_message();
  };
  expect_mismatch(MismatchKind::shape, [](Output& x) { x.out = x.out.transpose(1, 2); });
  expect_mismatch(MismatchKind::dtype, [](Output& x) { x.out = x.out.to(at::kFloat); });
  expect_mismatch(MismatchKind::dtype, [](Output& x) { x.lse = x.lse.to(at::kBFloat16); });
  expect_mismatch(MismatchKind::missing, [](Output& x) { x.out.reset(); });
  expect_mismatch(MismatchKind::missing, [](Output& x) { x.lse.reset(); });
  expect_mismatch(MismatchKind::missing, [](Output& x) { x.dk.reset(); });

  ComparisonFixture fixture("seq_lens=5");
  fixture.rank_outputs.pop_back();
  EXPECT_THROW(fixture.find_mismatch(), std::invalid_argument);
}

TEST(CompareOutputs, PaddingAllowsAnyOutputButRequiresZeroGradient) {
  for (const char* case_args : {"seq_lens=3 partition=padded", "seq_lens=3 max_seqlen=4"}) {
    ComparisonFixture fixture(std::string(case_args) + " backward=true");
    fixture.rank_outputs[1].out[0][1].fill_(NAN);
    EXPECT_EQ(fixture.get_message(), "");
    fixture.rank_outputs[1].dv[0][1][2].fill_(1e-6);
    EXPECT_THAT(fixture.get_message(), HasSubstr("dv of padding is not zero on rank 1"));
  }
}

TEST(CompareOutputs, OneWrongReplicaFails) {
  ComparisonFixture fixture("seq_lens=2 kv_lens=9 mesh=3 replicate_q=true");
  fixture.rank_outputs[2].out[0][1].mul_(2);
  EXPECT_EQ(fixture.find_mismatch().value().kind, MismatchKind::replicas);
}

TEST(CompareOutputs, LseUsesContractBase) {
  ComparisonFixture fixture("seq_lens=9", "normal", {.lse_base = LseBase::two});
  EXPECT_EQ(fixture.find_mismatch().value().output_kind, OutputKind::lse);
  for (Output& output : fixture.rank_outputs) {
    output.lse.mul_(std::numbers::log2e);
  }
  EXPECT_EQ(fixture.get_message(), "");
}

TEST(CompareOutputs, FullyMaskedQueryUsesContractConvention) {
  const auto is_accepted = [](EmptyRows convention, double lse, double out) {
    ComparisonFixture fixture("seq_lens=3 mask.causal=true mask.hidden_keys=0", "normal",
                              {.empty_rows = convention});
    fixture.rank_outputs[0].lse.select(2, 0).fill_(lse);
    fixture.rank_outputs[0].out.select(1, 0).fill_(out);
    return !fixture.find_mismatch();
  };
  EXPECT_TRUE(is_accepted(EmptyRows::minus_inf, -INFINITY, 0));
  EXPECT_FALSE(is_accepted(EmptyRows::minus_inf, 0, 0));
  EXPECT_FALSE(is_accepted(EmptyRows::minus_inf, -INFINITY, 1e-6));
  EXPECT_TRUE(is_accepted(EmptyRows::plus_inf, INFINITY, 0));
  EXPECT_TRUE(is_accepted(EmptyRows::zero, 0, 0));
  EXPECT_TRUE(is_accepted(EmptyRows::unspecified, NAN, NAN));
}

}  // namespace
}  // namespace shardcheck
