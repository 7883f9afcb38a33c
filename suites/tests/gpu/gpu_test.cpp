// The built-in strategies and faults on a GPU. Without one, the tests are skipped with the reason.
#include <shardcheck/faults.h>
#include <shardcheck/gtest.h>
#include <shardcheck/strategies.h>

#include <ranges>

namespace shardcheck {
namespace {

/// Checks the strategy on every `stride`-th case of its quick sweep, on at most `max_world_size`
/// ranks. Processes that share a GPU are time-sliced, and each has a CUDA context of its own.
class GpuStrategy : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { SHARDCHECK_NEEDS({.gpus = 1}); }

  static void expect_pass(Backend backend, int stride, int max_world_size) {
    const Implementation strategy = builtin_strategy(GetParam());
    std::vector<Case> cases = generate_sweep(strategy.contract);
    std::erase_if(cases, [&](const Case& c) { return c.mesh.size() > max_world_size; });
    const Report report =
        check(strategy, cases | std::views::stride(stride) | std::ranges::to<std::vector>(),
              {.backend = backend, .device = c10::kCUDA});
    EXPECT_TRUE(report.ok()) << report;
  }
};

// First, because a forked rank can use a GPU only while this process has not initialized CUDA.
TEST_P(GpuStrategy, PassesOnProcesses) {
  expect_pass(Backend::processes, 4, 4);
}

TEST_P(GpuStrategy, PassesOnThreads) {
  expect_pass(Backend::threads, 1, 8);
}

TEST_P(GpuStrategy, PassesOnNccl) {
  expect_pass(Backend::nccl, 1, 4);
}

INSTANTIATE_TEST_SUITE_P(Builtin, GpuStrategy,
                         testing::ValuesIn(list_builtin_strategies() |
                                           std::views::transform(&Implementation::name) |
                                           std::ranges::to<std::vector>()));

TEST(GpuFaults, GetTheSameVerdictAsOnTheCpu) {
  SHARDCHECK_NEEDS({.gpus = 1});
  for (const Fault& fault : list_faults()) {
    // Code that is not thread-safe needs forked ranks, and CUDA is initialized here.
    if (!fault.implementation || !fault.implementation->contract.thread_safe) {
      continue;
    }
    const Report cpu_report = check(*fault.implementation, Sweep::quick, {.shrink = false});
    const Report report = check(*fault.implementation, {cpu_report.failures.at(0).case_},
                                {.device = c10::kCUDA, .shrink = false});
    EXPECT_EQ(report.verdict, fault.verdict) << report;
  }
}

}  // namespace
}  // namespace shardcheck
