// Tests how rank pools start, fail, recover and shut down.
#include "helpers.h"

#include <shardcheck/distributed/create_rank_pool.h>

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <format>
#include <thread>

namespace shardcheck::test {
namespace {

using namespace std::chrono_literals;

ON_ANY_BACKEND(Failures);

RunResult run_with_text(RankPool& pool, const std::string& text, const RunOptions& options = {}) {
  return pool.run(2, {{text}, {text}}, options);
}

TEST_P(Failures, ExceptionIsReportedAndNextRunCompletes) {
  const auto pool = start_ranks(backend, [](const Rank& rank, const Payload&) {
    TORCH_CHECK(rank.global_rank != 2, "injected error");
    rank.group->barrier()->wait();
    return Payload();
  });
  const RunResult failed_run = run_once(*pool, 2, {.first_rank = 1});
  expect_failure(failed_run, RunStatus::threw, {"Rank 1 threw: injected error"});
  EXPECT_EQ(failed_run.rank, 1);
  EXPECT_TRUE(has_completed(run_once(*pool, 2)));
}

TEST_P(Failures, InfiniteLoopTimesOut) {
  static std::atomic<bool> is_released;
  is_released = false;
  const auto pool = start_ranks(backend, [](const Rank& rank, const Payload&) {
    rank.group->barrier()->wait();
    while (rank.global_rank == 2 && !is_released) {
      std::this_thread::sleep_for(1ms);
    }
    rank.group->barrier()->wait();
    return Payload();
  });
  EXPECT_TRUE(has_completed(run_once(*pool, 2)));
  expect_failure(run_once(*pool, 2, {.first_rank = 1, .timeout = 1500ms}), RunStatus::timeout,
                 {"Rank 1 computed for more than 1.5 s", "last operation: barrier()"});
  EXPECT_TRUE(has_completed(run_once(*pool, 2)));
  is_released = true;
}

TEST_P(Failures, RankThatCatchesCancellationDoesNotHang) {
  const RunResult result = try_run(2, [](const Rank& rank) {
    while (rank.global_rank == 0) {
      try {
        rank.group->barrier()->wait();
      } catch (const std::exception&) {
        continue;
      }
    }
  });
  expect_failure(result, RunStatus::deadlock, {"rank 1, which has returned"});
}

TEST_P(Failures, CoordinatorExceptionReachesAllProcesses) {
  const auto pool = start_ranks(backend, [](const Rank&, const Payload&) { return Payload(); });
  expect_exception([&] { pool->run_as_coordinator([&] { return pool->run(2, {}, {}).message; }); },
                   "one payload per rank");
  if (backend == Backend::mpi) {
    expect_failure(run_once(*pool, get_mpi_world_size() + 1), RunStatus::skipped, {"the job has"});
  }
}

/// Returns this process's call count. Rank 1 exits or raises a signal if `input.text` is "exit" or
/// a signal number.
Payload count_calls_or_crash(const Rank& rank, const Payload& input) {
  static int call_count = 0;
  if (rank.global_rank == 1 && input.text == "exit") {
    std::exit(3);
  }
  if (rank.global_rank == 1 && !input.text.empty()) {
    std::raise(std::stoi(input.text));
  }
  rank.group->barrier()->wait();
  return {std::to_string(++call_count)};
}

void expect_recovers_from_crash(RankPool& pool) {
  EXPECT_EQ(run_with_text(pool, "").results.at(1).text, "1");
  EXPECT_EQ(run_with_text(pool, "").results.at(1).text, "2")
      << "ranks must persist, and share no statics";
  const RunResult crashed_run = run_with_text(pool, std::to_string(SIGSEGV));
  expect_failure(crashed_run, RunStatus::died, {"Rank 1 was killed by SIGSEGV"});
  EXPECT_EQ(crashed_run.rank, 1);
  EXPECT_EQ(run_with_text(pool, "").results.at(0).text, "1");
}

TEST(Processes, CrashReportsRankAndSignal) {
  const auto pool = start_ranks(Backend::processes, count_calls_or_crash);
  expect_recovers_from_crash(*pool);
  expect_failure(run_with_text(*pool, std::to_string(SIGABRT)), RunStatus::died,
                 {"Rank 1 was killed by SIGABRT"});
  expect_failure(run_with_text(*pool, std::to_string(SIGKILL)), RunStatus::died, {"SIGKILL"});
  expect_failure(run_with_text(*pool, "exit"), RunStatus::died, {"Rank 1 exited with status 3"});
}

// ctest runs this under mpiexec, and expects the job to terminate with a message.
TEST(Processes, DISABLED_ExitTerminatesMpiJob) {
  const auto pool = start_ranks(Backend::mpi, count_calls_or_crash);
  pool->run_as_coordinator([&] { return run_with_text(*pool, "exit").message; });
  FAIL() << "the job continued";
}

TEST(Processes, PayloadPreservesDtypesStridesAndUndefinedTensors) {
  const auto pool =
      start_ranks(Backend::processes, [](const Rank&, const Payload& input) { return input; });
  const at::Tensor sliced = at::arange(600'000, at::kDouble).view({-1, 6}).narrow(1, 1, 2).t();
  const Payload result =
      pool->run(1, {{"text", {sliced, {}, make_sentinel_tensor(0)}}}, {}).results.at(0);
  require_equal(result.tensors.at(0), sliced);
  EXPECT_EQ(result.tensors[0].strides(), sliced.strides());
  EXPECT_FALSE(result.tensors.at(1).defined());
  EXPECT_THROW(pool->run(1, {{"", {sliced.to_sparse()}}}, {}), std::invalid_argument);
}

TEST(Processes, DestroyedPoolLeaksNoDescriptorOrChild) {
  const auto count_descriptors = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  };
  const auto initial_count = count_descriptors();
  expect_recovers_from_crash(*start_ranks(Backend::processes, count_calls_or_crash));
  EXPECT_EQ(count_descriptors(), initial_count);
  EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1);
}

TEST(Processes, RanksExitWhenParentIsKilled) {
  for (const int signal : {SIGINT, SIGKILL}) {
    // The pipe reports POLLHUP once every process that inherited its write end has exited.
    std::array<int, 2> pipe_descriptors = {};
    ASSERT_EQ(pipe(pipe_descriptors.data()), 0);
    const pid_t parent = fork();
    if (parent == 0) {
      std::signal(SIGINT, SIG_DFL);
      run_ranks(2, [&](const Rank& rank) {
        rank.group->barrier()->wait();
        TORCH_CHECK(rank.global_rank == 1 || write(pipe_descriptors[1], "x", 1) == 1);
        std::this_thread::sleep_for(2min);
      });
      _exit(0);
    }
    close(pipe_descriptors[1]);
    char byte = 0;
    ASSERT_EQ(read(pipe_descriptors[0], &byte, 1), 1);
    kill(parent, signal);
    waitpid(parent, nullptr, 0);
    pollfd read_end = {.fd = pipe_descriptors[0], .events = POLLIN};
    EXPECT_EQ(poll(&read_end, 1, 60'000), 1);
    EXPECT_EQ(read_end.revents, POLLHUP);
    close(pipe_descriptors[0]);
  }
}

/// Returns a command that reruns the current test, which must call `serve_as_rank`.
SpawnCommand make_respawn_command(std::string setup, bool use_fork_server) {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  return {
      {std::filesystem::read_symlink("/proc/self/exe"),
       std::format("--gtest_filter={}.{}", test.test_suite_name(), test.name()), "--gtest_brief=1"},
      std::move(setup),
      use_fork_server};
}

TEST(Spawn, RanksReceiveSetupAndRecoverFromCrash) {
  const std::string large_setup(1 << 20, '\0');
  if (is_spawned_rank()) {
    serve_as_rank([&](const std::string& setup) {
      TORCH_CHECK(setup == large_setup, "unexpected setup: ", setup);
      return count_calls_or_crash;
    });
  }
  for (const bool use_fork_server : {false, true}) {
    const auto pool = start_fresh_ranks(make_respawn_command(large_setup, use_fork_server));
    expect_recovers_from_crash(*pool);
    pool->restart();
    EXPECT_EQ(run_with_text(*pool, "").results.at(0).text, "1");
    expect_failure(run_once(*start_fresh_ranks(make_respawn_command("text", use_fork_server)), 1),
                   RunStatus::threw, {"unexpected setup: text"});
  }
}

TEST(Spawn, ProgramThatDoesNotServeIsReported) {
  expect_failure(run_once(*start_fresh_ranks({{"true"}}), 2), RunStatus::died,
                 {"exited with status 0 while starting up"});
  expect_failure(run_once(*start_fresh_ranks({{"true"}, "", /*use_fork_server=*/true}), 2),
                 RunStatus::died, {"The fork server exited with status 0 while starting up"});
  expect_failure(run_once(*start_fresh_ranks({{"/no/such/program"}}), 1), RunStatus::died, {"127"});
  EXPECT_THROW(start_fresh_ranks({}), std::invalid_argument);
  EXPECT_THROW(serve_as_rank({}), std::logic_error);
}

/// Returns "<cached world size> <call count>", both of which are static in this process.
Payload cache_world_size(const Rank& rank, const Payload& /*input*/) {
  static const int world_size = rank.group->getSize();
  static int call_count = 0;
  return {std::format("{} {}", world_size, ++call_count)};
}

std::string get_first_result(RankPool& pool, int world_size, int first_rank = 0) {
  return run_once(pool, world_size, {.first_rank = first_rank}).results.at(0).text;
}

TEST(PoolPerMesh, CachedWorldSizeStaysValidOnForkAndSpawn) {
  if (is_spawned_rank()) {
    serve_as_rank([](const std::string&) { return cache_world_size; });
  }
  for (const auto& [backend, use_fork_server] :
       {std::pair(Backend::processes, false), {Backend::spawn, false}, {Backend::spawn, true}}) {
    SpawnCommand command = make_respawn_command("", use_fork_server);
    const auto pool = create_rank_pool(
        {.backend = backend, .pool_per_mesh = true, .make_spawn_command = [&] { return command; }},
        cache_world_size);
    EXPECT_EQ(get_first_result(*pool, 2), "2 1");
    EXPECT_EQ(get_first_result(*pool, 1), "1 1");
    EXPECT_EQ(get_first_result(*pool, 1, /*first_rank=*/3), "1 1");
    EXPECT_EQ(get_first_result(*pool, 2), "2 2");
  }
}

TEST(PoolPerMesh, FullCacheEvictsSubgroupsFirst) {
  const auto pool = create_rank_pool({.pool_per_mesh = true}, cache_world_size);
  get_first_result(*pool, 2);
  get_first_result(*pool, 2, /*first_rank=*/1);
  get_first_result(*pool, 61);
  EXPECT_EQ(get_first_result(*pool, 2), "2 2");
  EXPECT_EQ(get_first_result(*pool, 2, /*first_rank=*/1), "2 1");
}

TEST(CreateRankPool, MissingSpawnCommandOrJobIsRejectedWithAlternative) {
  expect_exception([] { start_ranks(Backend::spawn, cache_world_size); }, "fresh_ranks");
  EXPECT_THAT([] { start_ranks(Backend::gloo, cache_world_size); },
              testing::ThrowsMessage<std::invalid_argument>(
                  testing::AllOf(HasSubstr("Gloo's headers"), HasSubstr("-m shardcheck"))));
}

}  // namespace
}  // namespace shardcheck::test
