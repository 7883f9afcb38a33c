// Measures the simulated mesh's overhead: one message as the world size grows, and one small run.

#include <shardcheck/distributed/run_ranks.h>

#include <ATen/ATen.h>
#include <benchmark/benchmark.h>

namespace shardcheck {
namespace {

constexpr int ring_step_count = 32;

Payload run_ring(const Rank& rank, const Payload& /*task*/) {
  const ProcessGroupPtr& group = rank.group;
  const int world_size = group->getSize();
  std::vector<at::Tensor> send_buffers = {at::zeros({64})};
  std::vector<at::Tensor> recv_buffers = {at::empty({64})};
  for (int step = 0; step < ring_step_count; ++step) {
    group->startCoalescing(at::kCPU);
    group->send(send_buffers, (group->getRank() + 1) % world_size, 0);
    group->recv(recv_buffers, (group->getRank() + world_size - 1) % world_size, 0);
    group->endCoalescing(at::kCPU)->wait();
    std::swap(recv_buffers, send_buffers);
  }
  return {};
}

/// Issues the collectives of Ulysses attention, without its computation.
Payload run_all_to_alls(const Rank& rank, const Payload& task) {
  at::Tensor x = task.tensors[0];
  std::vector<int64_t> equal_splits;
  for (int call = 0; call < 4; ++call) {
    at::Tensor y = at::empty_like(x);
    rank.group->getDefaultBackend()->alltoall_base(y, x, equal_splits, equal_splits)->wait();
    x = y;
  }
  return {.tensors = {x}};
}

void time_runs(benchmark::State& state, Backend backend, const RankFunction& function,
               const Payload& task) {
  const int world_size = state.range(0);
  const auto pool = start_ranks(backend, function);
  const auto run_tasks = [&] {
    const RunResult result = pool->run(world_size, std::vector(world_size, task), {.seed = 1});
    if (result.outcome != RunStatus::completed) {
      state.SkipWithError(result.message);
    }
  };
  run_tasks();  // Starts the ranks.
  while (state.KeepRunning()) {
    run_tasks();
  }
}

void time_message(benchmark::State& state) {
  time_runs(state, Backend::threads, run_ring, {});
  state.counters["per_message"] = benchmark::Counter(
      state.range(0) * ring_step_count,
      benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert);
}

void time_small_run(benchmark::State& state, Backend backend) {
  time_runs(state, backend, run_all_to_alls, {.tensors = {at::zeros({1024})}});
}

// Process ranks run first, because fork is slower in a larger process.
BENCHMARK_CAPTURE(time_small_run, processes, Backend::processes)
    ->Name("small_run/processes")
    ->Arg(4)
    ->Arg(8)
    ->UseRealTime();
BENCHMARK_CAPTURE(time_small_run, threads, Backend::threads)
    ->Name("small_run/threads")
    ->Arg(4)
    ->Arg(8)
    ->UseRealTime();
BENCHMARK(time_message)->Name("message")->Arg(16)->Arg(128)->Arg(1024)->UseRealTime();

}  // namespace
}  // namespace shardcheck

BENCHMARK_MAIN();
