// Tests the device-independent code on a fake accelerator.
#include "../distributed/helpers.h"
#include "fake_device.h"

#include <shardcheck/check.h>
#include <shardcheck/strategies.h>

namespace shardcheck::test {
namespace {

class OnDevice : public OnAnyBackend {
 protected:
  OnDevice() { options.device = fake_device_type; }
};
INSTANTIATE_TEST_SUITE_P(Any, OnDevice, testing::ValuesIn(list_test_backends()),
                         format_backend_name);

TEST_P(OnDevice, RanksGetRoundRobinDevicesAndDistinctStreams) {
  const RunResult result = run(3, [](const Rank& rank) {
    EXPECT_EQ(rank.device, c10::Device(fake_device_type, rank.global_rank % 2));
    EXPECT_EQ(get_current_stream().device(), rank.device);
    EXPECT_NE(get_current_stream().id(), 0);
    return at::full({1}, get_current_stream().id(), at::device(fake_device_type));
  });
  ASSERT_TRUE(result.results.at(0).tensors[0].is_cpu());
  if (backend == Backend::threads) {
    EXPECT_FALSE(result.results[0].tensors[0].equal(result.results[2].tensors[0]));
  }
}

TEST_P(OnDevice, OperationReadsOnIssuingStreamAndWritesOnWaitingStream) {
  run(2, [](const Rank& rank) {
    const at::Tensor send_buffer =
        make_rank_values(rank.global_rank, 4).view({2, 2}).to(rank.device).t();
    const at::Tensor receive_buffer = make_sentinel_tensor(4).to(rank.device);
    const at::Tensor columns = make_sentinel_tensor(6).view({3, 2}).to(rank.device);
    all_gather(rank.group, columns.unbind(1), make_rank_values(rank.global_rank, 3).to(rank.device))
        ->wait();
    require_equal(columns.cpu(), at::stack({make_rank_values(0, 3), make_rank_values(1, 3)}, 1));

    drain_copy_streams();
    rank.group->startCoalescing(fake_device_type);
    send(rank.group, send_buffer, 1 - rank.global_rank);
    recv(rank.group, receive_buffer, 1 - rank.global_rank);
    const Work work = rank.group->endCoalescing(fake_device_type);
    EXPECT_THAT(drain_copy_streams(),
                testing::AllOf(testing::SizeIs(2), testing::Each(get_current_stream())));
    EXPECT_TRUE(receive_buffer.cpu().isnan().all().item<bool>());
    const c10::StreamGuard guard(c10::Stream(c10::Stream::UNSAFE, rank.device, 1'000'000));
    drain_copy_streams();
    work->wait();
    EXPECT_THAT(drain_copy_streams(),
                testing::AllOf(testing::SizeIs(2), testing::Each(get_current_stream())));
    require_equal(receive_buffer.cpu(), make_rank_values(1 - rank.global_rank, 4));
  });
}

TEST_P(OnDevice, HazardsAndCpuTensorsAreReported) {
  const RunResult result = try_run(2, [](const Rank& rank) {
    const at::Tensor x = make_rank_values(0, 2).to(rank.device);
    const Work work = broadcast(rank.group, x, 0);
    x.add_(1);
    work->wait();
  });
  expect_failure(result, RunStatus::misuse, {"Rank 0 changed the send buffer"});
  const auto reduce_cpu_tensor = [](const Rank& rank) {
    all_reduce(rank.group, make_sentinel_tensor(1))->wait();
  };
  EXPECT_THAT(run(2, reduce_cpu_tensor).notes, Contains(HasSubstr("reject a CPU tensor")));
}

TEST_P(OnDevice, AllowTf32OverridesGlobalFlagsDuringRun) {
  for (const bool allow_tf32 : {false, true}) {
    at::globalContext().setAllowTF32CuBLAS(!allow_tf32);
    options.allow_tf32 = allow_tf32;
    run(2, [allow_tf32](const Rank& rank) {
      rank.group->barrier()->wait();
      EXPECT_EQ(at::globalContext().allowTF32CuBLAS(), allow_tf32);
      EXPECT_EQ(at::globalContext().allowTF32CuDNN(), allow_tf32);
    });
    EXPECT_EQ(at::globalContext().allowTF32CuBLAS(), !allow_tf32);
  }
}

// As with a GPU, autograd throws in forked processes after these tests have run backward.
TEST(ChecksOnDevice, StrategiesPassWithBackward) {
  for (const Implementation& strategy : list_builtin_strategies()) {
    const auto cases =
        generate_sweep(strategy.contract) | std::views::stride(7) | std::ranges::to<std::vector>();
    const Report report = check(strategy, cases, {.device = fake_device_type, .shrink = false});
    EXPECT_TRUE(report.ok()) << report;
    EXPECT_THAT(report.notes, testing::Not(Contains(HasSubstr("CPU tensor")))) << report;
  }
}

TEST(ChecksOnDevice, ForkAfterBackwardThrowsInvalidArgument) {
  const auto run_backward = [](const Rank&) { at::ones({1}).requires_grad_().sum().backward(); };
  run_backward({});
  expect_exception([&] { run_ranks(1, run_backward); }, "use the threads backend");
}

/// Truncates the fp32 mantissa to TF32's 10 bits.
at::Tensor truncate_to_tf32(const at::Tensor& x) {
  return x.contiguous().view(at::kInt).bitwise_and(~0x1FFF).view(at::kFloat);
}

TEST(ChecksOnDevice, Tf32MatmulPassesOnlyIfContractDeclaresIt) {
  const auto tf32_attention = [](const Shard& x) {
    const at::Tensor scores = truncate_to_tf32(x.q).matmul(truncate_to_tf32(x.k).mT()) * x.scale();
    return truncate_to_tf32(scores.softmax(-1)).matmul(truncate_to_tf32(x.v));
  };
  Contract contract = {
      .layouts = {Layout::bhsd}, .dtypes = {at::kFloat}, .scale = true, .thread_safe = true};
  std::vector<Case> cases = generate_sweep(contract);
  for (Case& c : cases) {
    c.mesh = 1;
  }
  EXPECT_EQ(check({"tf32", tf32_attention, contract}, {cases.back()}, {.shrink = false}).verdict,
            Verdict::wrong);
  contract.precision.tf32 = true;
  const Report report = check({"tf32", tf32_attention, contract}, cases);
  EXPECT_TRUE(report.ok()) << report;
}

}  // namespace
}  // namespace shardcheck::test
