#include <shardcheck/gtest/mesh_test.h>

#include <ATen/ATen.h>
#include <gtest/gtest-spi.h>

#include <cstdlib>

namespace {

using MyCollective = shardcheck::MeshTest;

TEST_F(MyCollective, AllReduceSumsOverRanks) {
  const shardcheck::RunResult result = run(4, [](const shardcheck::Rank& rank) {
    std::vector<at::Tensor> x = {at::ones({1})};
    rank.group->allreduce(x)->wait();
    EXPECT_EQ(x[0].item<float>(), 4);
  });
  EXPECT_EQ(result.trace.count(0, "all_reduce"), 1);
  EXPECT_LE(result.trace.max_bytes_sent(), 12);
}

TEST_F(MyCollective, FailedExpectationOnRankFailsTest) {
  const auto expect_rank_zero = [](const shardcheck::Rank& rank) {
    EXPECT_EQ(rank.global_rank, 0);
  };
  EXPECT_NONFATAL_FAILURE(run(2, expect_rank_zero), "Rank 1 threw");
}

TEST_F(MyCollective, SkipOnRankSkipsRun) {
  const shardcheck::RunResult result =
      try_run(2, [](const shardcheck::Rank&) { GTEST_SKIP() << "needs a kernel"; });
  EXPECT_EQ(result.outcome, shardcheck::RunStatus::skipped);
  EXPECT_TRUE(result.message.starts_with("needs a kernel")) << result.message;
}

TEST_F(MyCollective, FailureBeforeSkipOnRankFailsTest) {
  const auto fail_then_skip = [](const shardcheck::Rank&) {
    ADD_FAILURE();
    GTEST_SKIP();
  };
  EXPECT_NONFATAL_FAILURE(run(1, fail_then_skip), "Rank 0 threw");
}

/// Returns the backend of a MeshTest that is constructed with the variable `name` set to `value`.
shardcheck::Backend get_fixture_backend(const char* name, const char* value) {
  struct Fixture : shardcheck::MeshTest {
    using MeshTest::backend;
    void TestBody() override {}
  };
  setenv(name, value, 1);
  const shardcheck::Backend backend = Fixture().backend;
  unsetenv(name);
  return backend;
}

TEST(MeshTestBackend, FollowsBackendVariableAndIgnoresSingleProcessJob) {
  using shardcheck::Backend;
  EXPECT_EQ(get_fixture_backend("SHARDCHECK_BACKEND", "threads"), Backend::threads);
  EXPECT_EQ(get_fixture_backend("SHARDCHECK_BACKEND", "spawn"), Backend::processes);
  EXPECT_EQ(get_fixture_backend("PMI_SIZE", "1"), Backend::processes);
  EXPECT_EQ(get_fixture_backend("PMI_SIZE", "2"), Backend::mpi);
}

TEST(ThreadRankDeathTest, ExitWithStatusZeroFailsProgram) {
  const auto call_exit = [](const shardcheck::Rank&) { std::exit(0); };
  EXPECT_EXIT(shardcheck::run_ranks(1, call_exit, shardcheck::Backend::threads),
              testing::ExitedWithCode(EXIT_FAILURE), "exit was called during a run");
}

// ctest runs this under mpiexec with one process.
TEST(DISABLED_MpiLauncher, SizeThatDiffersFromMpiIsRejected) {
  const auto run_on_mpi = [] {
    return shardcheck::run_ranks(1, [](const shardcheck::Rank&) {}, shardcheck::Backend::mpi);
  };
  ASSERT_TRUE(shardcheck::has_completed(run_on_mpi()));
  setenv("PMI_SIZE", "3", 1);
  EXPECT_THROW(run_on_mpi(), std::invalid_argument);
}

}  // namespace
