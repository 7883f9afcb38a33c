#pragma once

#include <shardcheck/distributed/run_ranks.h>
#include <shardcheck/gtest/mesh_test.h>

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <ranges>
#include <string>
#include <vector>

namespace shardcheck::test {

using Tensors = std::vector<at::Tensor>;
using Work = c10::intrusive_ptr<c10d::Work>;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

/// Parameterizes a suite over the threads and processes backends, or over MPI under mpiexec.
class OnAnyBackend : public MeshTest, public testing::WithParamInterface<Backend> {
 protected:
  OnAnyBackend() { backend = GetParam(); }
};

/// Returns the largest world size that a test may use on `backend`.
inline int get_max_world_size(Backend backend) {
  return backend == Backend::mpi ? get_mpi_world_size() : 4;
}

using RankTestFunction = std::function<void(const ProcessGroupPtr&, int, int)>;

/// Runs `function(group, rank, world_size)` at world sizes 1, 2 and the maximum for `backend`.
inline void run_for_each_world_size(Backend backend, const RankTestFunction& function) {
  const auto ranks = start_ranks(backend, [&](const Rank& rank, const Payload&) {
    function(rank.group, rank.group->getRank(), rank.group->getSize());
    return Payload();
  });
  for (const int world_size : {1, 2, get_max_world_size(backend)}) {
    const RunOptions options = {.seed = static_cast<uint64_t>(world_size)};
    EXPECT_TRUE(has_completed(run_once(*ranks, world_size, options))) << world_size << " ranks";
  }
}

inline std::vector<Backend> list_test_backends() {
  if (get_mpi_world_size() > 0) {
    return {Backend::mpi};
  }
  return {Backend::threads, Backend::processes};
}

inline std::string format_backend_name(const testing::TestParamInfo<Backend>& info) {
  return info.param == Backend::mpi       ? "mpi"
         : info.param == Backend::threads ? "threads"
                                          : "processes";
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name to declare.
#define ON_ANY_BACKEND(Suite) \
  using Suite = OnAnyBackend; \
  INSTANTIATE_TEST_SUITE_P(Any, Suite, testing::ValuesIn(list_test_backends()), format_backend_name)
// NOLINTEND(bugprone-macro-parentheses)

/// Returns `count` values that encode the `source` rank, the `destination` rank and their index.
inline at::Tensor make_rank_values(int source, int64_t count, int destination = 0) {
  return at::arange(count, at::kFloat) + 1000 * source + 100 * destination;
}

/// Returns an output buffer of `count` elements, filled with the sentinel -1.
inline at::Tensor make_sentinel_tensor(int64_t count) {
  return at::full({count}, -1.0F);
}

/// Returns `make_tensor(rank)` for each rank in [0, world_size).
Tensors make_per_rank_tensors(int world_size, const auto& make_tensor) {
  return std::ranges::to<Tensors>(std::views::iota(0, world_size) |
                                  std::views::transform(make_tensor));
}

/// Returns the concatenation of `make_rank_values(rank, count, destination)` over all ranks.
inline at::Tensor concatenate_rank_values(int world_size, int64_t count, int destination = 0) {
  return at::cat(make_per_rank_tensors(
      world_size, [&](int rank) { return make_rank_values(rank, count, destination); }));
}

/// Throws if the dtypes or values differ, which fails the run on any backend.
inline void require_equal(const at::Tensor& actual, const at::Tensor& expected) {
  TORCH_CHECK(actual.scalar_type() == expected.scalar_type() && at::equal(actual, expected),
              "expected ", expected, ", got ", actual);
}

inline Work send(const ProcessGroupPtr& group, const at::Tensor& tensor, int destination,
                 int tag = 0) {
  Tensors tensors = {tensor};
  return group->send(tensors, destination, tag);
}

inline Work recv(const ProcessGroupPtr& group, const at::Tensor& tensor, int source, int tag = 0) {
  Tensors tensors = {tensor};
  return group->recv(tensors, source, tag);
}

inline Work all_reduce(const ProcessGroupPtr& group, const at::Tensor& tensor,
                       const c10d::ReduceOp& op = c10d::ReduceOp::SUM) {
  Tensors tensors = {tensor};
  return group->allreduce(tensors, {.reduceOp = op});
}

inline Work broadcast(const ProcessGroupPtr& group, const at::Tensor& tensor, int root) {
  Tensors tensors = {tensor};
  return group->broadcast(tensors, {.rootRank = root});
}

inline Work all_gather(const ProcessGroupPtr& group, const Tensors& outputs,
                       const at::Tensor& input) {
  std::vector<Tensors> lists = {outputs};
  Tensors inputs = {input};
  return group->allgather(lists, inputs);
}

// The single-tensor collectives use the c10d::Backend names, which every supported LibTorch has.
inline c10::intrusive_ptr<c10d::Backend> get_default_backend(const ProcessGroupPtr& group) {
  return group->getDefaultBackend();
}

inline Work all_gather(const ProcessGroupPtr& group, at::Tensor output, at::Tensor input) {
  return get_default_backend(group)->_allgather_base(output, input);
}

inline Work all_to_all(const ProcessGroupPtr& group, at::Tensor output, at::Tensor input,
                       std::vector<int64_t> output_splits = {},
                       std::vector<int64_t> input_splits = {}) {
  return get_default_backend(group)->alltoall_base(output, input, output_splits, input_splits);
}

/// Coalesces the operations that `issue_ops` issues into one batch.
Work issue_batch(const ProcessGroupPtr& group, const auto& issue_ops) {
  group->startCoalescing(at::kCPU);
  issue_ops();
  return group->endCoalescing(at::kCPU);
}

/// Sends `out` to the next rank and receives `in` from the previous one.
inline Work exchange_in_ring(const ProcessGroupPtr& group, const at::Tensor& out,
                             const at::Tensor& in) {
  const int rank = group->getRank();
  const int world_size = group->getSize();
  return issue_batch(group, [&] {
    send(group, out, (rank + 1) % world_size);
    recv(group, in, (rank + world_size - 1) % world_size);
  });
}

/// Expects that `function` throws an `Exception` with `substring` in its message.
template <typename Exception = std::invalid_argument>
void expect_exception(const auto& function, const std::string& substring) {
  EXPECT_THAT(function, testing::ThrowsMessage<Exception>(HasSubstr(substring)));
}

inline void expect_failure(const RunResult& result, RunStatus expected_status,
                           const std::vector<std::string>& substrings) {
  EXPECT_EQ(result.outcome, expected_status) << result.message;
  for (const std::string& substring : substrings) {
    EXPECT_THAT(result.message, HasSubstr(substring));
  }
}

}  // namespace shardcheck::test
