// Tests the code that calls the CUDA driver API, against a fake driver.
#include "fake_driver.h"

#include <shardcheck/distributed/fresh_ranks.h>
#include <shardcheck/distributed/job_ranks.h>
#include <shardcheck/gtest.h>
#include <shardcheck/nccl_sim.h>

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <array>
#include <cstdlib>

namespace shardcheck {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class CudaDriver : public testing::Test {
 protected:
  CudaDriver() {
    fake_driver::set_initialized(false);
    unsetenv("SHARDCHECK_REQUIRE");
  }
};

/// Computes attention on the local shard only, which is correct at world size 1.
at::Tensor single_rank_attention(const Shard& x) {
  return at::scaled_dot_product_attention(x.q, x.k, x.v);
}

const Case tiny_case = {.seq_lens = {3}, .mesh = 1, .layout = Layout::bhsd};

TEST_F(CudaDriver, UnmetRequirementIsReportedWithoutInitializingCuda) {
  EXPECT_EQ(find_unmet_requirement({.gpus = 0}), std::nullopt);
  EXPECT_EQ(find_unmet_requirement({.gpus = 3}), "needs 3 GPUs, and this machine has 2");
  EXPECT_EQ(find_unmet_requirement({.compute_capability = 8.0}),
            "needs compute capability 8.0, and a GPU here has 7.5");
  EXPECT_THAT(find_unmet_requirement({.gpus = 2, .compute_capability = 7.5}),
              testing::AnyOf(std::nullopt, "needs a CUDA build of LibTorch"));
  EXPECT_FALSE(is_cuda_initialized());
  fake_driver::set_initialized(true);
  EXPECT_TRUE(is_cuda_initialized());
}

TEST_F(CudaDriver, CheckSkipsCasesUnlessCudaIsRequired) {
  const Implementation hopper_only = {
      "hopper_only", single_rank_attention, {.min_compute_capability = 9.0}};
  const Report report = check(hopper_only, {tiny_case, tiny_case});
  EXPECT_EQ(report.verdict, Verdict::skipped);
  EXPECT_THAT(to_text(report), HasSubstr("2 cases: needs compute capability 9.0"));
  const auto run_as_test = [&] {
    return check_as_test(*make_check_target(hopper_only), std::vector{tiny_case}, {});
  };
  EXPECT_EQ(run_as_test().status, TestResult::skipped);
  EXPECT_THAT([&] { check(hopper_only, {tiny_case}, {.device = c10::kCPU}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("the contract needs a GPU")));

  setenv("SHARDCHECK_REQUIRE", "cuda", 1);
  EXPECT_EQ(run_as_test().status, TestResult::failed);
  EXPECT_THAT(run_as_test().text,
              HasSubstr("forbids skipping this: it needs compute capability 9.0"));
  setenv("SHARDCHECK_REQUIRE", "gpu", 1);
  EXPECT_THAT(run_as_test().text, HasSubstr("must be empty or 'cuda', got 'gpu'"));
}

TEST_F(CudaDriver, RanksAreSpawnedAfterCudaInitialization) {
  const auto correct_if_forked = [](const Shard& x) {
    return is_spawned_rank() ? x.q : single_rank_attention(x);
  };
  const auto correct_if_spawned = [](const Shard& x) {
    return is_spawned_rank() ? single_rank_attention(x) : x.q;
  };
  EXPECT_TRUE(matches_reference(correct_if_forked, tiny_case));
  fake_driver::set_initialized(true);
  EXPECT_TRUE(matches_reference(correct_if_spawned, tiny_case));
}

TEST_F(CudaDriver, ForkAfterCudaInitializationSuggestsOtherBackends) {
  SHARDCHECK_NEEDS({.gpus = 1});
  fake_driver::set_initialized(true);
  EXPECT_THAT(
      [] { check({"single_rank", single_rank_attention}, {tiny_case}, {.device = c10::kCUDA}); },
      ThrowsMessage<std::invalid_argument>(HasSubstr("use the threads backend")));
}

TEST_F(CudaDriver, NcclSimCopiesOnDeviceAndStreamOfEachCall) {
  fake_driver::set_initialized(true);
  std::array<ncclComm_t, 3> comms = {};
  ASSERT_EQ(ncclCommInitAll(comms.data(), 3, nullptr), ncclSuccess);
  std::array<float, 3> x = {1, 2, 4};
  const auto get_stream = [&](int rank) { return reinterpret_cast<cudaStream_t>(&comms[rank]); };
  ncclGroupStart();
  for (int rank = 0; rank < 3; ++rank) {
    float* device_pointer = fake_driver::toggle_address_space(&x[rank]);
    ncclAllReduce(device_pointer, device_pointer, 1, ncclFloat, ncclSum, comms[rank],
                  get_stream(rank));
  }
  ASSERT_EQ(ncclGroupEnd(), ncclSuccess);
  EXPECT_THAT(x, ElementsAre(7, 7, 7));
  const fake_driver::CopyRecord a = {0, get_stream(0)};
  const fake_driver::CopyRecord b = {1, get_stream(1)};
  const fake_driver::CopyRecord c = {0, get_stream(2)};
  EXPECT_THAT(fake_driver::take_copies(), ElementsAre(a, b, c, a, b, c));
  std::ranges::for_each(comms, ncclCommDestroy);
}

TEST(SharedGpu, SecondProcessGetsDistinctHostId) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  const std::string gpu_key = "shardcheck-gpu-000000000000000000000000000000a1";
  store->add(gpu_key, 1);
  start_ranks({.store = store,
               .rank = 3,
               .size = 4,
               .make_backend = [](auto&&...) { return c10::intrusive_ptr<c10d::Backend>(); },
               .device = {c10::kCUDA, 1}},
              [](const Rank&, const Payload& payload) { return payload; });
  EXPECT_STREQ(std::getenv("NCCL_HOSTID"), (gpu_key + "-3").c_str());
}

}  // namespace
}  // namespace shardcheck
