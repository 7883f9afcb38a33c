// Tests the causes that no registered fault has. Each implementation here is the reference, either
// on a different case or with modified outputs.

#include "comparison_fixture.h"

#include <shardcheck/internal/diagnose.h>

#include <format>
#include <functional>

namespace shardcheck {
namespace {

using testing::IsSupersetOf;
using OutputMutation = std::function<void(Output&, const GlobalInputs&)>;

/// Diagnoses an implementation that receives `case_args`, but applies `override_args` too and then
/// `mutate`.
Diagnosis diagnose_case(const std::string& case_args, const std::string& override_args,
                        const OutputMutation& mutate = {},
                        const std::string& input_name = "normal") {
  ComparisonFixture fixture(case_args, input_name);
  const ShardingPlan computed_plan = make_plan(parse_case(case_args + " " + override_args));
  const auto run_implementation = [&](const GlobalInputs& inputs) {
    Output global_output = compute_rounded_reference(computed_plan, inputs);
    if (mutate) {
      mutate(global_output, inputs);
    }
    return split_output(fixture.plan, global_output);
  };
  fixture.rank_outputs = run_implementation(fixture.inputs);
  return diagnose_mismatch(fixture.plan, {}, fixture.inputs, fixture.rank_outputs,
                           fixture.find_mismatch().value(), run_implementation);
}

/// Returns "kind: message" for the diagnosed cause, or "none".
std::string format_cause(const std::string& case_args, const std::string& override_args,
                         const OutputMutation& mutate = {},
                         const std::string& input_name = "normal") {
  const auto cause = diagnose_case(case_args, override_args, mutate, input_name).cause;
  return cause ? cause->kind + ": " + cause->message : "none";
}

TEST(Diagnosis, WrongRopeSettingIsReported) {
  const std::string case_args = "seq_lens=12 rope.pairing=half";
  EXPECT_THAT(format_cause(case_args, "rope.pairing=interleaved"),
              HasSubstr("its pairing is interleaved, but the case's is half"));
  EXPECT_THAT(format_cause(case_args + " rope.theta=50", "rope.theta=10000"),
              HasSubstr("theta is 10000 instead of 50"));
  EXPECT_THAT(format_cause(case_args + " rope.theta=1000000", "rope.theta=10000"),
              HasSubstr("instead of 1000000."));
  EXPECT_THAT(format_cause(case_args + " rope.rotary_dim=8", "rope.rotary_dim=0"),
              HasSubstr("all channels instead of the first 8"));
}

TEST(Diagnosis, WrongPositionsReportIndexScheme) {
  EXPECT_THAT(
      format_cause("seq_lens=8 partition=zigzag rope.pairing=half", "positions=[0,1,4,5,6,7,2,3]"),
      HasSubstr("the shards are assumed to be contiguous"));
  EXPECT_THAT(
      format_cause("seq_lens=11 mesh=3 rope.pairing=half", "positions=[0,1,2,3,4,5,6,7,6,7,8]"),
      HasSubstr("each rank starts at rank * local length"));
}

TEST(Diagnosis, AttendedMaskedKeyIsReported) {
  EXPECT_EQ(format_cause("seq_lens=9 heads=1 mask.hidden_keys=2,5", "mask.hidden_keys=2"),
            "sees-masked-key: Mask violation: query 0 attends to key 5, which is masked.");
}

TEST(Diagnosis, WrongScoresAndScaledOutputsAreReported) {
  EXPECT_THAT(format_cause("seq_lens=9", "scale=1"), HasSubstr("scaled by 1 instead of 0.25"));
  EXPECT_THAT(format_cause("seq_lens=9 dtype=fp32", "scale=0.251"), HasSubstr("by 0.251 instead"));
  EXPECT_THAT(format_cause("seq_lens=9 dtype=fp64", "scale=0.1"), HasSubstr("by 0.1 instead"));
  EXPECT_THAT(format_cause("seq_lens=9 heads=2 sinks=[2,-1]", "sinks=[2,2]"),
              HasSubstr("Head 1 uses the sink of head 0."));
  EXPECT_THAT(format_cause("seq_lens=9 heads=1 alibi=[0.1]", "alibi=[0.3]"),
              HasSubstr("wrong-bias"));
  EXPECT_THAT(format_cause("seq_lens=9 mesh=4", "", [](Output& x, auto&) { x.out.mul_(4); }),
              HasSubstr("out is 4 times too large, which is the world size."));
  EXPECT_THAT(format_cause("seq_lens=9", "", [](Output& x, auto&) { x.lse.add_(std::log(3)); }),
              HasSubstr("as if each key counted 3 times"));
}

TEST(Diagnosis, LargeCaseIsDiagnosedFromOneHead) {
  const std::string case_args =
      "seq_lens=4 kv_lens=4100 heads=32 kv_heads=4 head_dim=64 layout=bhsd mask.align=top_left";
  EXPECT_THAT(format_cause(case_args, "scale=0.25"), HasSubstr("scaled by 0.25 instead of 0.125"));
  EXPECT_THAT(format_cause(case_args + " alibi=standard sinks=random", "alibi=none"),
              HasSubstr("ALiBi is ignored"));
  EXPECT_THAT(format_cause(case_args + " rope.pairing=half", "rope.pairing=interleaved"),
              HasSubstr("its pairing is interleaved"));
  EXPECT_THAT(format_cause(case_args + " dtype=fp32 mask.hidden_keys=2,5", "mask.hidden_keys=2"),
              HasSubstr("attends to key 5, which is masked"));
  const OutputMutation read_wrong_kv_head = [plan = make_plan(parse_case(case_args))](
                                                Output& x, GlobalInputs inputs) {
    inputs.k = inputs.k.roll(1, 1);
    inputs.v = inputs.v.roll(1, 1);
    x.out.select(1, 21).copy_(compute_rounded_reference(plan, inputs).out.select(1, 21));
  };
  EXPECT_THAT(format_cause(case_args, "", read_wrong_kv_head),
              HasSubstr("Query head 21 reads KV head 1 instead of KV head 2."));
}

TEST(Diagnosis, PermutedTokensReportPartitionOrder) {
  const OutputMutation permute_to_zigzag = [](Output& x, auto&) {
    x.out = take_rows(x.out, 1, {0, 1, 6, 7, 2, 3, 4, 5});
  };
  EXPECT_THAT(format_cause("seq_lens=8", "", permute_to_zigzag),
              HasSubstr("The tokens are in zigzag order"));
}

TEST(Diagnosis, WrongFullyMaskedQueryReportsConvention) {
  const std::string case_args = "seq_lens=4 mask.causal=true mask.hidden_keys=0";
  EXPECT_THAT(format_cause(case_args, "", [](Output& x, auto&) { x.lse.select(2, 0).zero_(); }),
              HasSubstr("its LSE is 0, but the contract's empty_rows specifies -inf"));
  EXPECT_THAT(format_cause(case_args, "", [](Output& x, auto&) { x.out.select(1, 0).fill_(NAN); }),
              HasSubstr("Query 0 is fully masked"));
}

TEST(Diagnosis, NanFromPaddingIsReported) {
  const OutputMutation add_zero_times_v = [](Output& x, const GlobalInputs& inputs) {
    x.out.add_(0 * inputs.v.sum(1, /*keepdim=*/true));
  };
  EXPECT_THAT(format_cause("seq_lens=5,3", "", add_zero_times_v, "nan-padding"),
              HasSubstr("padding-nan"));
}

TEST(Diagnosis, MissingInverseRopeInGradientIsReported) {
  const std::string case_args = "seq_lens=9 rope.pairing=half backward=true";
  const Problem problem = make_plan(parse_case(case_args)).problem;
  const OutputMutation rotate_dk = [&](Output& x, auto&) {
    x.dk.copy_(apply_rope(x.dk, Layout::bshd, Rope(), problem.compute_kv_positions()));
  };
  EXPECT_THAT(format_cause(case_args, "", rotate_dk),
              HasSubstr("dK lacks the inverse RoPE rotation"));
}

// Both tokens have the same position, whether each rank counts from 0 or the angles are rounded.
TEST(Diagnosis, SeveralMatchingRootCausesReportOnlySymptom) {
  const Diagnosis diagnosis =
      diagnose_case("seq_lens=2 rope.pairing=half rope.offset=30011", "positions=[0,0]");
  EXPECT_THAT(diagnosis.candidate_kinds, IsSupersetOf({"rope-local-positions", "ignored-option"}));
  EXPECT_EQ(diagnosis.cause.value().kind, "rope-positions");
}

TEST(Diagnosis, UnexplainedErrorReportsNoCause) {
  const auto add_q = [](Output& x, const GlobalInputs& inputs) { x.out.add_(inputs.q, 0.3); };
  const auto add_k = [](Output& x, const GlobalInputs& inputs) { x.dk.add_(inputs.k, 0.3); };
  for (int seed = 0; seed < 12; ++seed) {
    const std::string case_args = std::format(
        "heads=1 rope.pairing=half sinks=random mask.causal=true backward=true seq_lens={} seed={}",
        2 + seed / 2, seed);
    SCOPED_TRACE(case_args);
    EXPECT_EQ(format_cause(case_args, "", add_q), "none");
    EXPECT_EQ(format_cause(case_args, "", add_k), "none");
    EXPECT_EQ(format_cause(case_args + " seq_lens=9", "scale=0.6 rope.theta=3"), "none");
  }
}

}  // namespace
}  // namespace shardcheck
