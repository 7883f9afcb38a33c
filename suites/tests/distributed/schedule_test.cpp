// Runs are deterministic, identical across backends, and traced.
#include "helpers.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <nlohmann/json.hpp>

#include <random>
#include <set>
#include <thread>

namespace shardcheck::test {
namespace {

ON_ANY_BACKEND(RandomPrograms);
ON_ANY_BACKEND(Traces);
ON_ANY_BACKEND(Generators);

/// Runs a valid program that every rank generates identically from `seed`. Its operations use two
/// groups, are waited for late and in random order, and depend on earlier results.
Payload run_random_program(const Rank& rank, uint64_t seed, int step_count) {
  std::mt19937 generator(seed);
  const int world_size = rank.group->getSize();
  std::vector<int> reversed_ranks(world_size);
  std::iota(reversed_ranks.rbegin(), reversed_ranks.rend(), 0);
  const std::vector<ProcessGroupPtr> groups = {rank.group, new_group(rank, reversed_ranks)};
  std::vector<std::pair<Work, at::Tensor>> pending;
  Payload results;
  at::Tensor state = at::randn({1}).to(at::kBFloat16);
  for (int step = 0; step < step_count || !pending.empty(); ++step) {
    if (!pending.empty() && (step >= step_count || generator() % 2 == 0)) {
      const auto selected_work = pending.begin() + generator() % pending.size();
      selected_work->first->wait();
      state = selected_work->second.sum().sin();
      results.tensors.push_back(selected_work->second);
      pending.erase(selected_work);
      continue;
    }
    const ProcessGroupPtr& group = groups[generator() % 2];
    const int group_rank = group->getRank();
    const int64_t count = generator() % 5;
    const int peer = generator() % world_size;
    const auto make_data = [&](int64_t n) { return at::randn({n}, at::kBFloat16) + state; };
    at::Tensor in = make_data(count * world_size);
    at::Tensor out = make_data(count * world_size);
    const std::vector<std::function<Work()>> calls = {
        [&] { return all_reduce(group, out); },
        [&] { return broadcast(group, out, peer); },
        [&] { return all_gather(group, out, make_data(count)); },
        [&] { return all_to_all(group, out, in); },
        [&] {
          return get_default_backend(group)->_reduce_scatter_base(out = make_data(count), in);
        },
        [&] {
          return issue_batch(group, [&] {
            send(group, in, (group_rank + peer) % world_size);
            recv(group, out, (group_rank + world_size - peer) % world_size);
          });
        }};
    const Work work = calls[generator() % calls.size()]();
    pending.emplace_back(work, out);
  }
  return results;
}

/// Starts a rank pool that runs random programs, each seeded by the text of its payload.
std::unique_ptr<RankPool> start_program_pool(Backend backend, int step_count) {
  return start_ranks(backend, [step_count](const Rank& rank, const Payload& payload) {
    return run_random_program(rank, std::stoi(payload.text), step_count);
  });
}

RunResult run_program(RankPool& ranks, int world_size, int program, uint64_t seed) {
  return ranks.run(world_size, std::vector<Payload>(world_size, {std::to_string(program)}),
                   {.seed = seed});
}

TEST_P(RandomPrograms, ResultsAndTraceMatchThreadBackend) {
  const auto threads = start_program_pool(Backend::threads, 30);
  const auto ranks = start_program_pool(backend, 30);
  ranks->run_as_coordinator([&] {
    for (int program = 0; program < 40; ++program) {
      SCOPED_TRACE(program);
      const int world_size = get_max_world_size(backend) - program % 2;
      const RunResult expected = run_program(*threads, world_size, program, program);
      const RunResult actual = run_program(*ranks, world_size, program, program);
      EXPECT_TRUE(has_completed(expected));
      EXPECT_TRUE(has_completed(actual));
      EXPECT_TRUE(actual.trace == expected.trace);
      for (int rank = 0; rank < world_size; ++rank) {
        require_equal(at::cat(actual.results.at(rank).tensors),
                      at::cat(expected.results.at(rank).tensors));
      }
    }
    return std::string();
  });
}

TEST(Schedule, SameSeedGivesSameTraceUnderCpuLoad) {
  for (const Backend backend : {Backend::threads, Backend::processes}) {
    const auto ranks = start_program_pool(backend, 6);
    const RunResult first = run_program(*ranks, 4, 1, 7);
    ASSERT_TRUE(has_completed(first));
    // Generate bursts of load on every core, to preempt the ranks at varying points.
    std::vector<std::jthread> load_threads(std::thread::hardware_concurrency());
    for (std::jthread& thread : load_threads) {
      thread = std::jthread([](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
          while (std::chrono::steady_clock::now() < deadline) {
          }
          std::this_thread::sleep_for(std::chrono::microseconds(100));
        }
      });
    }
    for (int i = 0; i < 1000; ++i) {
      ASSERT_TRUE(run_program(*ranks, 4, 1, 7).trace == first.trace) << "run " << i;
    }
  }
}

TEST(Schedule, DifferentSeedsGiveDifferentSchedules) {
  const auto ranks = start_program_pool(Backend::threads, 6);
  std::set<std::string> traces;
  for (int seed = 0; seed < 20; ++seed) {
    traces.insert(chrome_trace(run_program(*ranks, 4, 1, seed).trace));
  }
  EXPECT_GE(traces.size(), 15);
}

TEST(Schedule, ThreadBackendSupports1024Ranks) {
  const auto run_ring = [](const Rank& rank) {
    const at::Tensor in = make_sentinel_tensor(1);
    exchange_in_ring(rank.group, at::full({1}, rank.global_rank, at::kFloat), in)->wait();
    TORCH_CHECK(in.item<int>() == (rank.global_rank + 1023) % 1024);
    all_reduce(rank.group, in)->wait();
    TORCH_CHECK(in.item<int>() == 1023 * 512);
  };
  EXPECT_TRUE(has_completed(run_ranks(1024, run_ring, Backend::threads)));
  const auto send_without_recv = [](const Rank& rank) {
    send(rank.group, make_sentinel_tensor(1), (rank.global_rank + 1) % 1024)->wait();
  };
  const RunResult result = run_ranks(1024, send_without_recv, Backend::threads);
  expect_failure(result, RunStatus::deadlock,
                 {"0 -> 1 -> 2", "... -> 1023 -> 0", "and 1016 more ranks"});
  EXPECT_LT(result.message.size(), 2000);
}

TEST_P(Traces, RecordOperationsBytesAndPeers) {
  const RunResult result = run(2, [](const Rank& rank) {
    all_gather(rank.group, at::empty({2}, at::kLong), at::ones({1}, at::kLong))->wait();
    exchange_in_ring(rank.group, make_rank_values(0, 3 + rank.global_rank),
                     make_sentinel_tensor(4 - rank.global_rank))
        ->wait();
  });
  EXPECT_EQ(result.trace.count(0, "all_gather"), 1);
  EXPECT_LE(result.trace.max_bytes_sent(), 24);
  EXPECT_EQ(result.trace.bytes_sent(0), 8 + 12);
  EXPECT_EQ(result.trace.bytes_received(0), 8 + 16);
  const std::vector<TraceEvent>& rank_events = result.trace.ranks.at(1);
  EXPECT_THAT(rank_events.at(1).peers, ElementsAre(0));
  EXPECT_EQ(rank_events.at(1).batch, rank_events.at(2).batch);
  EXPECT_GT(rank_events.at(1).issue_time, rank_events.at(0).completion_time);

  const auto events = nlohmann::json::parse(chrome_trace(result.trace)).at("traceEvents");
  ASSERT_EQ(events.size(), 2 * (1 + 3));
  EXPECT_EQ(events[2]["name"], "send");
  EXPECT_EQ(events[2]["args"]["bytes_sent"], 12);
  EXPECT_NE(events[2]["tid"], events[3]["tid"]) << "overlapping operations need separate tracks";
}

TEST_P(Generators, EachRankHasIndependentState) {
  at::manual_seed(3);
  const at::Tensor initial_state = at::detail::getDefaultCPUGenerator().get_state();
  const auto sample_tensors = [](const Rank& rank) {
    const at::Tensor unseeded = at::rand({4});
    at::manual_seed(5);
    rank.group->barrier()->wait();
    const at::Tensor first = at::randn({4});
    rank.group->barrier()->wait();
    return Tensors{unseeded, at::cat({first, at::dropout(at::ones({32}), 0.5, true)})};
  };
  const RunResult result = run(2, sample_tensors);
  EXPECT_FALSE(result.results.at(0).tensors[0].equal(result.results.at(1).tensors[0]));
  require_equal(result.results[0].tensors[1], result.results[1].tensors[1]);
  require_equal(run(2, sample_tensors).results.at(1).tensors[0], result.results[1].tensors[0]);
  require_equal(at::detail::getDefaultCPUGenerator().get_state(), initial_state);
}

TEST_P(Generators, RankUsesOneIntraOpThread) {
  run(2, [](const Rank&) { EXPECT_EQ(at::get_num_threads(), 1); });
}

}  // namespace
}  // namespace shardcheck::test
