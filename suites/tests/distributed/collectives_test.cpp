// The conformance suite: the required result of each operation on every backend and through
// nccl_sim.
#include "helpers.h"
#include "nccl_api_backend.h"

namespace shardcheck::test {
namespace {

/// The API through which a rank's operations reach the engine.
enum class FrontEnd { c10d, nccl_on_mesh, nccl_standalone };

class Collectives : public testing::TestWithParam<std::pair<Backend, FrontEnd>> {
 protected:
  static void run_for_each_world_size(const RankTestFunction& function) {
    const auto [backend, front_end] = GetParam();
    if (front_end == FrontEnd::nccl_standalone) {
      for (const int world_size : {1, 2, 4}) {
        run_on_nccl_threads(world_size, [&](ncclComm_t comm, int rank) {
          function(make_nccl_api_group(comm), rank, world_size);
        });
      }
      return;
    }
    test::run_for_each_world_size(
        backend, [&](const ProcessGroupPtr& group, int rank, int world_size) {
          function(front_end == FrontEnd::c10d ? group : make_nccl_api_group(nccl_comm(group)),
                   rank, world_size);
        });
  }

  /// Only the c10d front end supports bitwise reductions and 16-bit integers.
  static bool is_c10d_front_end() { return GetParam().second == FrontEnd::c10d; }
};

std::vector<Collectives::ParamType> list_configurations() {
  std::vector<Collectives::ParamType> configurations = {
      {Backend::threads, FrontEnd::nccl_standalone}};
  for (const Backend backend : list_test_backends()) {
    configurations.emplace_back(backend, FrontEnd::c10d);
    configurations.emplace_back(backend, FrontEnd::nccl_on_mesh);
  }
  return configurations;
}

std::string format_configuration_name(const testing::TestParamInfo<Collectives::ParamType>& info) {
  const auto [backend, front_end] = info.param;
  return front_end == FrontEnd::nccl_standalone
             ? "nccl_sim"
             : format_backend_name({backend, 0}) + (front_end == FrontEnd::c10d ? "" : "_nccl_sim");
}

INSTANTIATE_TEST_SUITE_P(Any, Collectives, testing::ValuesIn(list_configurations()),
                         format_configuration_name);

TEST_P(Collectives, BroadcastCopiesFromEveryRoot) {
  run_for_each_world_size([](const ProcessGroupPtr& group, int rank, int world_size) {
    for (int root = 0; root < world_size; ++root) {
      const at::Tensor x = make_rank_values(rank, 2 * root);
      broadcast(group, x, root)->wait();
      require_equal(x, make_rank_values(root, 2 * root));
    }
    group->barrier()->wait();
  });
}

TEST_P(Collectives, AllGatherConcatenatesInEveryVariant) {
  run_for_each_world_size([](const ProcessGroupPtr& group, int rank, int world_size) {
    const at::Tensor expected = concatenate_rank_values(world_size, 3);
    const at::Tensor concatenated = make_sentinel_tensor(3 * world_size);
    all_gather(group, concatenated, make_rank_values(rank, 3))->wait();
    require_equal(concatenated, expected);

    const at::Tensor in_place = make_sentinel_tensor(3 * world_size);
    const at::Tensor local_chunk = in_place.narrow(0, 3 * rank, 3).copy_(make_rank_values(rank, 3));
    all_gather(group, in_place, local_chunk)->wait();
    require_equal(in_place, expected);

    const at::Tensor columns = make_sentinel_tensor(3 * world_size).view({3, world_size});
    all_gather(group, columns.unbind(1), make_rank_values(rank, 3))->wait();
    require_equal(columns.t().flatten(), expected);

    const Tensors unequal = make_per_rank_tensors(world_size, make_sentinel_tensor);
    all_gather(group, unequal, make_rank_values(rank, rank))->wait();
    require_equal(at::cat(unequal), at::cat(make_per_rank_tensors(
                                        world_size, [](int r) { return make_rank_values(r, r); })));
  });
}

TEST_P(Collectives, GatherThenScatterRoundTrips) {
  run_for_each_world_size([](const ProcessGroupPtr& group, int rank, int world_size) {
    const int root = world_size - 1;
    std::vector<Tensors> list;
    if (rank == root) {
      list = {make_per_rank_tensors(world_size, [](int) { return make_sentinel_tensor(2); })};
    }
    Tensors local_tensors = {make_rank_values(rank, 2)};
    group->gather(list, local_tensors, {.rootRank = root})->wait();
    for (int r = 0; r < world_size && rank == root; ++r) {
      require_equal(list[0][r], make_rank_values(r, 2));
      list[0][r].neg_();
    }
    group->scatter(local_tensors, list, {.rootRank = root})->wait();
    require_equal(local_tensors[0], -make_rank_values(rank, 2));
  });
}

TEST_P(Collectives, ReduceAndReduceScatterSumOverRanks) {
  run_for_each_world_size([](const ProcessGroupPtr& group, int rank, int world_size) {
    const auto compute_expected_sum = [&](int64_t count, int to) {
      return concatenate_rank_values(world_size, count, to).view({world_size, count}).sum(0);
    };
    Tensors x = {make_rank_values(rank, 3)};
    group->reduce(x, {.rootRank = world_size - 1})->wait();
    require_equal(x[0],
                  rank == world_size - 1 ? compute_expected_sum(3, 0) : make_rank_values(rank, 3));

    at::Tensor concatenated = at::cat(
        make_per_rank_tensors(world_size, [&](int to) { return make_rank_values(rank, 2, to); }));
    at::Tensor in_place = concatenated.narrow(0, 2 * rank, 2);
    get_default_backend(group)->_reduce_scatter_base(in_place, concatenated)->wait();
    require_equal(in_place, compute_expected_sum(2, rank));

    std::vector<Tensors> unequal = {
        make_per_rank_tensors(world_size, [&](int to) { return make_rank_values(rank, to, to); })};
    Tensors out = {make_sentinel_tensor(rank)};
    group->reduce_scatter(out, unequal)->wait();
    require_equal(out[0], compute_expected_sum(rank, rank));
  });
}

TEST_P(Collectives, AllToAllExchangesChunksInEveryVariant) {
  run_for_each_world_size([](const ProcessGroupPtr& group, int rank, int world_size) {
    const auto make_even_chunk = [&](int to) { return make_rank_values(rank, 2, to); };
    const at::Tensor even = make_sentinel_tensor(2 * world_size);
    all_to_all(group, even, at::cat(make_per_rank_tensors(world_size, make_even_chunk)))->wait();
    require_equal(even, concatenate_rank_values(world_size, 2, rank));

    const auto get_row_count = [](int from, int to) { return (from + 2 * to) % 3; };
    const auto make_chunk = [&](int from, int to) {
      return make_rank_values(from, 2 * get_row_count(from, to), to);
    };
    Tensors inputs =
        make_per_rank_tensors(world_size, [&](int to) { return make_chunk(rank, to); });
    const at::Tensor expected = at::cat(
        make_per_rank_tensors(world_size, [&](int from) { return make_chunk(from, rank); }));
    Tensors outputs = make_per_rank_tensors(
        world_size, [&](int from) { return make_sentinel_tensor(2 * get_row_count(from, rank)); });
    group->alltoall(outputs, inputs)->wait();
    require_equal(at::cat(outputs), expected);

    std::vector<int64_t> input_splits;
    std::vector<int64_t> output_splits;
    for (int peer = 0; peer < world_size; ++peer) {
      input_splits.push_back(get_row_count(rank, peer));
      output_splits.push_back(get_row_count(peer, rank));
    }
    const at::Tensor uneven = make_sentinel_tensor(expected.numel());
    const auto to_rows = [](const at::Tensor& flat) { return flat.view({flat.numel() / 2, 2}); };
    const at::Tensor input_rows = to_rows(at::cat(inputs));
    all_to_all(group, to_rows(uneven), input_rows, output_splits, input_splits)->wait();
    require_equal(uneven, expected);
  });
}

TEST_P(Collectives, AllReduceSupportsEveryReductionAndDtype) {
  run_for_each_world_size([](const ProcessGroupPtr& group, int rank, int world_size) {
    using Op = c10d::ReduceOp;
    const auto make_input = [](int r) { return at::tensor({r % 2 + 1, 2 - r % 2, r % 3}); };
    for (const auto dtype : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kInt,
                             at::kShort, at::kChar, at::kByte, at::kBool}) {
      if (dtype == at::kShort && !is_c10d_front_end()) {
        continue;
      }
      const auto check_reduction = [&](Op::RedOpType op, const auto& binary_op) {
        at::Tensor expected = make_input(0).to(dtype);
        for (int r = 1; r < world_size; ++r) {
          expected = binary_op(expected, make_input(r).to(dtype));
        }
        const at::Tensor x = make_input(rank).to(dtype);
        all_reduce(group, x, op)->wait();
        require_equal(x, expected);
      };
      check_reduction(Op::SUM, std::plus());
      check_reduction(Op::PRODUCT, std::multiplies());
      check_reduction(Op::MIN, at::minimum);
      check_reduction(Op::MAX, at::maximum);
      if (!at::isFloatingType(dtype) && is_c10d_front_end()) {
        check_reduction(Op::BAND, std::bit_and());
        check_reduction(Op::BOR, std::bit_or());
        check_reduction(Op::BXOR, std::bit_xor());
      }
    }
    const at::Tensor mean = at::full({1}, 2.0 * rank, at::kComplexDouble);
    all_reduce(group, mean, Op::AVG)->wait();
    TORCH_CHECK((mean - (world_size - 1)).abs().item<double>() < 1e-12);
    const at::Tensor integer_mean = at::full({1}, -2 * rank, at::kLong);
    all_reduce(group, integer_mean, Op::AVG)->wait();
    TORCH_CHECK(integer_mean.item<int64_t>() == 1 - world_size);
  });
}

TEST_P(Collectives, Bf16SumRoundsEachPartialResult) {
  run_for_each_world_size([](const ProcessGroupPtr& group, int rank, int) {
    // In bf16, 256 + 1 rounds to 256. An fp32 accumulator would reach 258 at world size 3 or more.
    const at::Tensor x = at::full({1}, rank == 0 ? 256 : 1, at::kBFloat16);
    all_reduce(group, x)->wait();
    TORCH_CHECK(x.item<float>() == 256);
  });
}

TEST_P(Collectives, CoalescedCollectivesProcessEveryTensor) {
  run_for_each_world_size([](const ProcessGroupPtr& group, int rank, int world_size) {
    Tensors tensors = {at::ones({2}), at::ones({0}), at::ones({1})};
    group->allreduce_coalesced(tensors)->wait();
    require_equal(at::cat(tensors), at::full({3}, world_size, at::kFloat));

    Tensors inputs = {make_rank_values(rank, 1), make_rank_values(rank, 2)};
    Tensors gathered = {make_sentinel_tensor(world_size), make_sentinel_tensor(2 * world_size)};
    get_default_backend(group)->allgather_into_tensor_coalesced(gathered, inputs)->wait();
    require_equal(gathered[1], concatenate_rank_values(world_size, 2));

    Tensors sums = {make_sentinel_tensor(1), make_sentinel_tensor(2)};
    get_default_backend(group)->reduce_scatter_tensor_coalesced(sums, gathered)->wait();
    require_equal(at::cat(sums), at::cat(inputs) * world_size);

    std::vector<Tensors> lists(world_size);
    std::ranges::generate(lists,
                          [] { return Tensors{make_sentinel_tensor(1), make_sentinel_tensor(2)}; });
    group->allgather_coalesced(lists, inputs)->wait();
    require_equal(lists[world_size - 1][1], make_rank_values(world_size - 1, 2));
  });
}

TEST_P(Collectives, BatchedRingDeliversEmptyAndLargeMessages) {
  run_for_each_world_size([](const ProcessGroupPtr& group, int rank, int world_size) {
    for (const int64_t count : {0, 5, 1'000'000}) {
      const at::Tensor in = make_sentinel_tensor(count);
      exchange_in_ring(group, make_rank_values(rank, count), in)->wait();
      require_equal(in, make_rank_values((rank + world_size - 1) % world_size, count));
    }
    issue_batch(group, [] {})->wait();
  });
}

}  // namespace
}  // namespace shardcheck::test
