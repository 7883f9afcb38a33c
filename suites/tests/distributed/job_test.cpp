// Tests ranks over a native c10d backend. Gloo needs Python and NCCL a GPU, so this uses a store.
#include "helpers.h"

#include <shardcheck/distributed/job_ranks.h>

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <atomic>
#include <future>
#include <thread>

namespace shardcheck::test {
namespace {

using namespace std::chrono_literals;

struct DeferredWork final : c10d::Work {
  explicit DeferredWork(std::function<void()> complete) : complete_(std::move(complete)) {}
  bool wait(std::chrono::milliseconds) override {
    complete_();
    return true;
  }
  std::function<void()> complete_;
};

/// Aborts the process on a size mismatch, as Gloo does. A send with tag 9 blocks until an abort.
class StoreBackend final : public c10d::Backend {
 public:
  StoreBackend(RunningJob::Store store, int rank, int size)
      : c10d::Backend(rank, size), store_(std::move(store)) {}

  void abort() override { aborted_ = true; }

  Work send(Tensors& x, int destination, int tag) override {
    while (tag == 9) {
      TORCH_CHECK(!aborted_, "aborted");
      std::this_thread::sleep_for(1ms);
    }
    const std::string key = register_message(rank_, destination, x[0]);
    store_->set(key, std::string(static_cast<char*>(x[0].data_ptr()), x[0].nbytes()));
    return c10::make_intrusive<DeferredWork>([] {});
  }

  Work recv(Tensors& x, int source, int) override {
    return c10::make_intrusive<DeferredWork>(
        [this, x = x[0], key = register_message(source, rank_, x[0], true)] {
          std::memcpy(x.data_ptr(), store_->get(key).data(), x.nbytes());
        });
  }

  Work allreduce(Tensors& x, const c10d::AllreduceOptions&) override {
    const Tensors buffers = make_per_rank_tensors(size_, [&](int) { return at::empty_like(x[0]); });
    std::vector<Work> works;
    for (int peer = 0; peer < size_; ++peer) {
      Tensors buffer = {buffers[peer]};
      send(x, peer, 0);
      works.push_back(recv(buffer, peer, 0));
    }
    return c10::make_intrusive<DeferredWork>([=] {
      std::ranges::for_each(works, [](const Work& work) { work->wait(); });
      x[0].copy_(at::stack(buffers).sum(0));
    });
  }

 private:
  std::string register_message(int source, int destination, const at::Tensor& x,
                               bool is_receive = false) {
    const std::string key = c10::str(source, ">", destination, "#",
                                     message_counts_[{source, destination, is_receive}]++);
    const std::string size = std::to_string(x.nbytes());
    if (store_->compareSet(key + "/size", "", size) != size) {
      std::abort();
    }
    return key;
  }

  RunningJob::Store store_;
  std::map<std::tuple<int, int, bool>, int> message_counts_;
  std::atomic<bool> aborted_ = false;
};

/// Runs the scenario that `input.text` names, and returns the input tensors and an all-reduced sum.
Payload run_scenario(const Rank& rank, const Payload& input) {
  const int global_rank = rank.global_rank;
  const std::string& scenario = input.text;
  TORCH_CHECK(scenario != "throw" || global_rank == 0, "injected error");
  if (scenario == "send first" || scenario == "blocked send") {
    send(rank.group, make_sentinel_tensor(1), 1 - global_rank, scenario == "blocked send" ? 9 : 0)
        ->wait();
  }
  if (scenario == "unwaited") {
    global_rank == 0 ? send(rank.group, make_sentinel_tensor(1), 1)
                     : recv(rank.group, make_sentinel_tensor(1), 0);
    return {};
  }
  const at::Tensor x = make_sentinel_tensor(scenario == "size mismatch" ? 1 + global_rank : 1);
  const ProcessGroupPtr reversed_group = new_group(rank, {1, 0});
  exchange_in_ring(reversed_group, make_rank_values(global_rank + 1, x.numel()), x)->wait();
  all_reduce(rank.group, x.mul_(global_rank + 1))->wait();
  Payload result = input;
  result.tensors.push_back(x);
  return result;
}

std::string run_all_scenarios(RankPool& pool) {
  const auto run_on_two_ranks = [&](const char* scenario,
                                    std::chrono::milliseconds timeout = 1min) {
    return pool.run(2, {{scenario}, {scenario}}, {.timeout = timeout});
  };
  const auto expect_run_completes = [&] {
    const RunResult result = run_on_two_ranks("");
    ASSERT_TRUE(has_completed(result));
    EXPECT_EQ(result.results[1].tensors[0].item<float>(), 2000 + 2 * 1000);
    EXPECT_EQ(result.trace.count(1, "all_reduce"), 1);
  };
  expect_run_completes();
  EXPECT_THAT(run_on_two_ranks("unwaited").notes, Contains(HasSubstr("never waited for")));
  expect_run_completes();
  expect_failure(run_on_two_ranks("size mismatch"), RunStatus::misuse, {"disagree on a size"});
  expect_run_completes();
  expect_failure(run_on_two_ranks("send first"), RunStatus::deadlock, {"ranks 0 -> 1 -> 0"});
  expect_failure(run_on_two_ranks("throw"), RunStatus::threw, {"Rank 1 threw: injected error"});
  expect_run_completes();
  expect_failure(run_on_two_ranks("blocked send", 1500ms), RunStatus::timeout,
                 {"No rank made progress for 1.5 s",
                  "rank 1, last operation: send(1 x Float to rank 0, tag 9)"});
  // Larger than the maximum size of a store value.
  const at::Tensor large_tensor = make_rank_values(0, 2'500'000);
  require_equal(pool.run(2, {{}, {"", {large_tensor}}}, {}).results.at(1).tensors.at(0),
                large_tensor);
  expect_failure(pool.run(64, std::vector<Payload>(64), {}), RunStatus::skipped,
                 {"needs 64 ranks"});
  return "done";
}

void run_job_process(RunningJob job) {
  job.make_backend = [](const RunningJob::Store& store, int rank, int size) {
    return c10::make_intrusive<StoreBackend>(store, rank, size);
  };
  const auto pool = start_ranks(std::move(job), run_scenario);
  EXPECT_EQ(pool->run_as_coordinator([&] { return run_all_scenarios(*pool); }), "done");
  EXPECT_TRUE(has_completed(run_once(*pool, 2)));
}

TEST(NativeBackend, FailuresMatchSimulatedMeshAndNextRunCompletes) {
  if (get_job_context().size > 1) {
    run_job_process(get_job_context());
    return;
  }
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::vector<std::future<void>> processes(3);
  for (int rank = 0; rank < 3; ++rank) {
    processes[rank] = std::async(std::launch::async, run_job_process, RunningJob{store, rank, 3});
  }
  std::ranges::for_each(processes, &std::future<void>::get);
}

TEST(NativeBackend, IncompleteJobIsRejected) {
  EXPECT_THROW(start_ranks(RunningJob(), run_scenario), std::invalid_argument);
}

}  // namespace
}  // namespace shardcheck::test
