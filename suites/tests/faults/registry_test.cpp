#include <shardcheck/check.h>
#include <shardcheck/distributed/ranks.h>
#include <shardcheck/faults.h>
#include <shardcheck/internal/check_target.h>
#include <shardcheck/serialization.h>
#include <shardcheck/strategies.h>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <ranges>
#include <set>
#include <string>
#include <vector>

namespace shardcheck {
namespace {

std::vector<Fault> list_attention_faults() {
  std::vector<Fault> faults = list_faults();
  std::erase_if(faults, [](const Fault& fault) { return !fault.implementation; });
  return faults;
}

/// Checks growing subsets of the quick sweep until the report has the expected verdict and cause.
/// The entire sweep of every fault takes minutes; `calibrate diagnosis-accuracy` runs it.
Report check_until_detected(const Fault& fault) {
  const std::vector<Case> cases = generate_sweep(fault.implementation->contract);
  Report report;
  for (const size_t stride : {12, 4, 1}) {
    const auto subset = cases | std::views::stride(stride) | std::ranges::to<std::vector>();
    report = check(*fault.implementation, subset);
    if (report.verdict == fault.verdict &&
        (fault.verdict != Verdict::wrong || report.failures[0].cause == fault.cause)) {
      break;
    }
  }
  return report;
}

Implementation get_fault_implementation(const std::string& name) {
  const std::vector<Fault> faults = list_faults();
  return *faults.at(std::ranges::find(faults, name, &Fault::name) - faults.begin()).implementation;
}

TEST(FaultRegistry, HasAtLeast40UniqueBf16AttentionFaults) {
  std::set<std::string> names;
  for (const Fault& fault : list_attention_faults()) {
    const Implementation& implementation = *fault.implementation;
    SCOPED_TRACE(implementation.name);
    EXPECT_TRUE(names.insert(implementation.name).second);
    EXPECT_THAT(implementation.contract.dtypes, testing::ElementsAre(at::kBFloat16));
    EXPECT_TRUE(fault.verdict != Verdict::wrong || !fault.cause.empty());
  }
  EXPECT_GE(names.size(), 40);
}

TEST(FaultSweep, EveryFaultGetsExpectedCauseAndItsFixPasses) {
  for (const Fault& fault : list_attention_faults()) {
    const Report report = check_until_detected(fault);
    SCOPED_TRACE(to_text(report));
    EXPECT_EQ(report.verdict, fault.verdict);
    if (report.failures.empty()) {
      continue;
    }
    if (fault.verdict == Verdict::wrong) {
      EXPECT_EQ(report.failures.size(), 1);
      EXPECT_EQ(report.failures[0].cause, fault.cause);
    }
    Implementation fixed = builtin_strategy(fault.fixed_by);
    fixed.contract = fault.implementation->contract;
    const Report fixed_report = check(fixed, {report.failures[0].case_});
    EXPECT_TRUE(fixed_report.ok()) << fixed_report;
  }
}

TEST(FaultSweep, TwoCombinedFaultsGiveTwoFailures) {
  Implementation combined = get_fault_implementation("fault/unmasked-padding");
  combined.contract.rope = true;
  combined.function = [padding = combined.function,
                       rope = get_fault_implementation("fault/unsharded-rope-table").function](
                          const Shard& x) { return x.case_.rope ? rope(x) : padding(x); };
  using testing::Field;
  EXPECT_THAT(check(combined).failures,
              testing::UnorderedElementsAre(Field(&Failure::cause, "zero-padding"),
                                            Field(&Failure::cause, "rope-local-positions")));
}

TEST(FaultSweep, RootCauseIsPreferredToEquallyFrequentSymptom) {
  EXPECT_THAT(check(get_fault_implementation("fault/merges-two-empties")).failures,
              testing::ElementsAre(testing::Field(&Failure::cause, "empty-block-nan")));
}

TEST(FaultDiagnosis, RoundedLseIsDiagnosedAsLowPrecision) {
  const Report report = check(get_fault_implementation("fault/sums-in-bf16"),
                              {parse_case("seq_lens=2 mesh=2 heads=1")});
  EXPECT_EQ(report.failures.at(0).cause, "low-precision");
}

TEST(SingleTokenFaults, AreDetectedByOneCheckAt4096Tokens) {
  for (const auto& [name, arguments] :
       {std::pair{"sees-one-key-ahead", "seq_lens=4096 mask.causal=true"},
        {"drops-last-key", "seq_lens=4096"},
        {"drops-remainder", "seq_lens=4097"},
        {"unmasked-padding", "seq_lens=4095"},
        {"sees-filler", "seq_lens=4095"},
        {"ignores-lengths", "seq_lens=4095 max_seqlen=4096"},
        {"window-one-short", "seq_lens=4096 mask.causal=true mask.window=2048,0"},
        {"document-ends-one-late", "seq_lens=4096 mask.documents=2048,2048"},
        {"rope-table-one-short", "seq_lens=4096 rope.pairing=half"},
        {"loses-last-value-gradient", "seq_lens=4096 backward=true"}}) {
    const CheckTargetPtr target =
        make_check_target(get_fault_implementation(std::string("fault/") + name));
    const Case c = parse_case(std::string(arguments) + " mesh=4 heads=1");
    const auto pool = start_ranks(Backend::threads, target->make_rank_function());
    EXPECT_EQ(target->run_case(*pool, c, DiagnosisMode::none).verdict, Verdict::wrong) << name;
  }
}

// Left padding also matches within the tolerance, since it changes only the mask of key 0.
TEST(FaultDiagnosis, MaskDifferenceWithinToleranceIsNotReported) {
  const Report report = check(
      get_fault_implementation("fault/ignores-lengths"),
      {parse_case("seq_lens=4095 max_seqlen=4096 mesh=4 heads=2 head_dim=64")}, {.shrink = false});
  EXPECT_THAT(report.failures.at(0).message,
              testing::HasSubstr("attends to key 4095, which is padding"));
}

TEST(RemainderFaults, FailOnlyOnNonDivisibleLength) {
  for (const auto& [name, verdict] : {std::pair{"fault/assumes-divisible", Verdict::crashed},
                                      {"fault/unmasked-padding", Verdict::wrong}}) {
    SCOPED_TRACE(name);
    const Implementation faulty = get_fault_implementation(name);
    EXPECT_EQ(check(faulty, {{.seq_lens = {12}, .mesh = 4}}).verdict, Verdict::pass);
    EXPECT_EQ(check(faulty, {{.seq_lens = {13}, .mesh = 4}}).verdict, verdict);
  }
}

}  // namespace
}  // namespace shardcheck
