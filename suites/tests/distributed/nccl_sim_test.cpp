// Tests the parts of NCCL's API that the conformance suite does not cover.
#include "helpers.h"
#include "nccl_api_backend.h"

#include <dlfcn.h>

#include <array>
#include <future>

namespace shardcheck::test {
namespace {

ON_ANY_BACKEND(NcclOnMesh);

ncclResult_t all_reduce_scalar(float& x, ncclComm_t comm) {
  return ncclAllReduce(&x, &x, 1, ncclFloat, ncclSum, comm, nullptr);
}

/// Expects that `result` is ncclInvalidArgument, with `substring` in the last error message.
void expect_invalid_argument(ncclResult_t result, const std::string& substring) {
  EXPECT_EQ(result, ncclInvalidArgument) << substring;
  EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr(substring));
}

/// Expects that `result` is ncclInvalidUsage, with `substring` in the last error message.
void expect_invalid_usage(ncclResult_t result, const std::string& substring) {
  EXPECT_EQ(result, ncclInvalidUsage) << substring;
  EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr(substring));
}

TEST(NcclSim, OneThreadDrivesSeveralRanksInsideGroup) {
  std::array<ncclComm_t, 3> comms = {};
  const std::array devices = {0, 0, 0};
  check_nccl(ncclCommInitAll(comms.data(), 3, devices.data()));
  std::array<float, 3> x = {1, 2, 4};
  std::array<ncclComm_t, 3> reversed = {};
  check_nccl(ncclGroupStart());
  for (int rank = 0; rank < 3; ++rank) {
    check_nccl(ncclGroupStart());
    check_nccl(all_reduce_scalar(x[rank], comms[rank]));
    check_nccl(ncclGroupEnd());
  }
  EXPECT_THAT(x, ElementsAre(1, 2, 4)) << "only the outermost group starts its calls";
  check_nccl(ncclGroupEnd());
  EXPECT_THAT(x, ElementsAre(7, 7, 7));

  check_nccl(ncclGroupStart());
  for (int rank = 0; rank < 3; ++rank) {
    check_nccl(ncclCommSplit(comms[rank], rank == 1 ? NCCL_SPLIT_NOCOLOR : 5, -rank,
                             &reversed[rank], nullptr));
  }
  check_nccl(ncclGroupEnd());
  EXPECT_EQ(reversed[1], nullptr);
  int split_rank = -1;
  check_nccl(ncclCommUserRank(reversed[2], &split_rank));
  EXPECT_EQ(split_rank, 0);
  std::ranges::for_each(comms, [](ncclComm_t comm) { check_nccl(ncclCommAbort(comm)); });

  check_nccl(ncclGroupStart());
  check_nccl(all_reduce_scalar(x[0], reversed[0]));
  check_nccl(all_reduce_scalar(x[2], reversed[2]));
  check_nccl(ncclGroupEnd());
  EXPECT_THAT(x, ElementsAre(14, 7, 14))
      << "a split communicator stays valid after its parent is aborted";
  for (ncclComm_t comm : reversed) {
    check_nccl(ncclCommFinalize(comm));
    EXPECT_EQ(all_reduce_scalar(x[0], comm), ncclInvalidArgument);
    check_nccl(ncclCommDestroy(comm));
  }
}

TEST(NcclSim, AllReduceSupportsEveryTypeAndOp) {
  run_on_nccl_threads(2, [](ncclComm_t comm, int rank) {
    const std::map<ncclDataType_t, at::ScalarType> types = {{ncclInt8, at::kChar},
                                                            {ncclUint8, at::kByte},
                                                            {ncclInt32, at::kInt},
                                                            {ncclUint32, at::kUInt32},
                                                            {ncclInt64, at::kLong},
                                                            {ncclUint64, at::kUInt64},
                                                            {ncclHalf, at::kHalf},
                                                            {ncclFloat, at::kFloat},
                                                            {ncclDouble, at::kDouble},
                                                            {ncclBfloat16, at::kBFloat16},
                                                            {ncclFloat8e4m3, at::kFloat8_e4m3fn},
                                                            {ncclFloat8e5m2, at::kFloat8_e5m2}};
    const std::map<ncclRedOp_t, float> expected_results = {
        {ncclSum, 8}, {ncclProd, 12}, {ncclMax, 6}, {ncclMin, 2}, {ncclAvg, 4}};
    ASSERT_EQ(types.size(), ncclNumTypes);
    for (const auto& [type, dtype] : types) {
      for (const auto& [op, expected] : expected_results) {
        const at::Tensor in = at::full({3}, 2.0F + 4 * rank).to(dtype);
        const at::Tensor out = at::zeros({3}).to(dtype);
        check_nccl(ncclAllReduce(in.data_ptr(), out.data_ptr(), 3, type, op, comm, nullptr));
        require_equal(out.to(at::kFloat), at::full({3}, expected));
        require_equal(in.to(at::kFloat), at::full({3}, 2.0F + 4 * rank));
      }
    }
  });
}

TEST(NcclSim, GatherAndScatterWorkInPlace) {
  run_on_nccl_threads(2, [](ncclComm_t comm, int rank) {
    std::array<int, 2> x = {-1, -1};
    x[rank] = 10 + rank;
    check_nccl(ncclGather(&x[rank], rank == 1 ? x.data() : nullptr, 1, ncclInt, 1, comm, nullptr));
    EXPECT_THAT(x, ElementsAre(10, rank == 1 ? 11 : -1));
    x[0] += 10 * rank;
    check_nccl(ncclScatter(rank == 1 ? x.data() : nullptr, &x[rank], 1, ncclInt, 1, comm, nullptr));
    EXPECT_EQ(x[rank], rank == 1 ? 11 : 20);
  });
}

TEST(NcclSim, DeadlockAndMisuseAreReportedOnEveryRank) {
  run_on_nccl_threads(2, [](ncclComm_t comm, int rank) {
    const float x = 0;
    expect_invalid_usage(ncclSend(&x, 1, ncclFloat, 1 - rank, comm, nullptr),
                         "deadlock: Deadlock: circular wait among ranks");
    ncclResult_t async_error = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(comm, &async_error));
    EXPECT_EQ(async_error, ncclInvalidUsage);
  });
  run_on_nccl_threads(2, [](ncclComm_t comm, int rank) {
    std::array<float, 2> x = {};
    expect_invalid_usage(ncclBcast(x.data(), 1 + rank, ncclFloat, 0, comm, nullptr),
                         "rank 0 sends 1 elements where rank 1 expects 2");
    EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("misuse"));
  });
  run_on_nccl_threads(2, [](ncclComm_t comm, int rank) {
    if (float x = 0; rank == 0) {
      expect_invalid_usage(all_reduce_scalar(x, comm), "rank 1, which has returned");
    }
  });
}

void all_reduce_without_group() {
  std::array<ncclComm_t, 2> comms = {};
  check_nccl(ncclCommInitAll(comms.data(), 2, nullptr));
  float x = 0;
  std::_Exit(all_reduce_scalar(x, comms[0]));
}

TEST(NcclSim, SingleThreadWithoutGroupGetsInvalidUsage) {
  if (dlsym(RTLD_DEFAULT, "__tsan_init") != nullptr) {
    GTEST_SKIP()
        << "ThreadSanitizer runs a background thread, so the process is never single-threaded.";
  }
  EXPECT_EXIT(all_reduce_without_group(), testing::ExitedWithCode(ncclInvalidUsage),
              "between ncclGroupStart and ncclGroupEnd");
}

TEST(NcclSim, AbortCancelsPendingCall) {
  std::array<ncclComm_t, 2> comms = {};
  check_nccl(ncclCommInitAll(comms.data(), 2, nullptr));
  std::promise<void> called;
  auto blocked_call = std::async(std::launch::async, [&] {
    float x = 0;
    check_nccl(ncclGroupStart());
    check_nccl(all_reduce_scalar(x, comms[0]));
    called.set_value();
    expect_invalid_usage(ncclGroupEnd(), "Rank 0 aborted");
  });
  called.get_future().wait();
  check_nccl(ncclCommAbort(comms[0]));
  blocked_call.get();
  check_nccl(ncclCommDestroy(comms[1]));
}

TEST(NcclSim, InvalidArgumentsAndUnsupportedCallsSetLastError) {
  ncclUniqueId id = {};
  ncclComm_t comm = nullptr;
  ncclComm_t other_comm = nullptr;
  expect_invalid_argument(ncclCommInitRank(&comm, 2, id, 0), "must come from ncclGetUniqueId");
  check_nccl(ncclGetUniqueId(&id));
  expect_invalid_argument(ncclCommInitRank(&comm, 2, id, 2), "rank must be in [0, 1], got 2");
  expect_invalid_argument(ncclCommInitAll(&comm, 1 << 30, nullptr), "nranks must be in [1, 4096]");
  ncclConfig_t config = {};
  expect_invalid_argument(ncclCommInitRankConfig(&comm, 2, id, 0, &config),
                          "NCCL_CONFIG_INITIALIZER");
  config = NCCL_CONFIG_INITIALIZER;
  check_nccl(ncclCommInitRankConfig(&comm, 2, id, 0, &config));
  expect_invalid_usage(ncclCommInitRank(&other_comm, 3, id, 1),
                       "nranks must be 2 as on the other ranks, got 3");
  expect_invalid_usage(ncclCommInitRank(&other_comm, 2, id, 0), "got 0 twice");
  check_nccl(ncclCommInitRankScalable(&other_comm, 2, 1, 1, &id, nullptr));

  float x = 0;
  expect_invalid_argument(all_reduce_scalar(x, nullptr), "ncclAllReduce: comm must not be null");
  expect_invalid_argument(ncclSend(nullptr, 1, ncclFloat, 1, comm, nullptr),
                          "sendbuff must not be null");
  expect_invalid_argument(ncclSend(&x, -1, ncclFloat, 1, comm, nullptr), "count");
  expect_invalid_argument(ncclSend(&x, 1, ncclNumTypes, 1, comm, nullptr), "datatype");
  expect_invalid_argument(ncclReduce(&x, &x, 1, ncclFloat, ncclNumOps, 0, comm, nullptr),
                          "op must be a built-in");
  check_nccl(ncclGroupStart());
  expect_invalid_argument(ncclRecv(&x, 1, ncclFloat, 2, comm, nullptr),
                          "peer must be in [0, 1], got 2");
  expect_invalid_argument(ncclGroupEnd(), "a call in the group failed");
  expect_invalid_usage(ncclGroupEnd(), "no matching ncclGroupStart");
  void* handle = nullptr;
  EXPECT_EQ(ncclCommRegister(comm, &x, 4, &handle), ncclInvalidUsage);
  EXPECT_STREQ(ncclGetLastError(nullptr), "ncclCommRegister: nccl_sim does not support this call");
  EXPECT_STREQ(ncclGetErrorString(ncclInvalidUsage), "invalid usage");
  int version = 0;
  check_nccl(ncclGetVersion(&version));
  EXPECT_EQ(version, NCCL_VERSION_CODE);
  check_nccl(ncclCommDestroy(comm));
  check_nccl(ncclCommDestroy(other_comm));
}

TEST_P(NcclOnMesh, RankCanCreateAndSplitCommunicators) {
  run(get_max_world_size(backend), [](const Rank& rank) {
    const int world_size = rank.group->getSize();
    ncclUniqueId id;
    check_nccl(ncclGetUniqueId(&id));
    broadcast(rank.group, at::from_blob(&id, {sizeof(id)}, at::kByte), 0)->wait();
    ncclComm_t comm = nullptr;
    check_nccl(ncclCommInitRank(&comm, world_size, id, world_size - 1 - rank.global_rank));
    float x = rank.global_rank;
    check_nccl(ncclBcast(&x, 1, ncclFloat, 0, comm, nullptr));
    EXPECT_EQ(x, world_size - 1);
    ncclComm_t split_comm = nullptr;
    check_nccl(ncclCommSplit(comm, rank.global_rank % 2, 0, &split_comm, nullptr));
    x = 1;
    check_nccl(all_reduce_scalar(x, split_comm));
    EXPECT_EQ(x, (world_size + 1 - rank.global_rank % 2) / 2);
    check_nccl(ncclCommDestroy(split_comm));
    check_nccl(ncclCommDestroy(comm));
  });
}

TEST_P(NcclOnMesh, FailuresAreReportedEvenIfResultCodesAreIgnored) {
  const auto send_before_recv = [](const Rank& rank) {
    float x = 0;
    ncclSend(&x, 1, ncclFloat, 1 - rank.global_rank, nccl_comm(rank.group), nullptr);
    ncclRecv(&x, 1, ncclFloat, 1 - rank.global_rank, nccl_comm(rank.group), nullptr);
  };
  expect_failure(try_run(2, send_before_recv), RunStatus::deadlock,
                 {"circular wait among ranks 0 -> 1 -> 0"});
  const auto exchange_in_place = [](const Rank& rank) {
    float x = 0;
    ncclGroupStart();
    ncclSend(&x, 1, ncclFloat, 1 - rank.global_rank, nccl_comm(rank.group), nullptr);
    ncclRecv(&x, 1, ncclFloat, 1 - rank.global_rank, nccl_comm(rank.group), nullptr);
    ncclGroupEnd();
  };
  expect_failure(try_run(2, exchange_in_place), RunStatus::misuse,
                 {"a buffer that the same batch sends"});
}

TEST_P(NcclOnMesh, UnclosedGroupFailsOnlyCurrentRun) {
  const auto ranks = start_ranks(backend, [](const Rank& rank, const Payload&) {
    float x = 1;
    check_nccl(ncclGroupStart());
    check_nccl(all_reduce_scalar(x, nccl_comm(rank.group)));
    if (rank.group->getSize() == 2) {
      check_nccl(ncclGroupEnd());
      TORCH_CHECK(x == 2);
    }
    return Payload();
  });
  expect_failure(run_once(*ranks, 1), RunStatus::misuse, {"returned between ncclGroupStart()"});
  EXPECT_TRUE(has_completed(run_once(*ranks, 2)));
}

}  // namespace
}  // namespace shardcheck::test
