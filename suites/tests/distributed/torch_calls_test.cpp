// Tests c10d features other than data movement: wait variants, subgroups and autograd.
#include "helpers.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>

namespace shardcheck::test {
namespace {

ON_ANY_BACKEND(TorchCalls);

TEST_P(TorchCalls, PremulSumScalesEachInput) {
  run_for_each_world_size(backend, [](const ProcessGroupPtr& group, int rank, int world_size) {
    using Op = c10d::ReduceOp;
    Op premultiplied = Op::SUM;
    premultiplied.op_ = Op::PREMUL_SUM;
    premultiplied.supplement_ = c10::make_intrusive<c10d::NCCLPreMulSumSupplement>(0.5 * rank);
    const at::Tensor scaled = at::full({1}, 4.0F);
    all_reduce(group, scaled, premultiplied)->wait();
    TORCH_CHECK(scaled.item<float>() == world_size * (world_size - 1));
  });
}

TEST_P(TorchCalls, BlockingCallsAndPollingNeedNoWait) {
  run_for_each_world_size(backend, [](const ProcessGroupPtr& group, int, int world_size) {
    Tensors x = {at::ones({1})};
    group->allreduce(x, {.asyncOp = false});
    TORCH_CHECK(x[0].item<float>() == world_size);
    const Work work = group->allreduce(x);
    while (!work->isCompleted()) {
    }
    TORCH_CHECK(x[0].item<float>() == world_size * world_size);
    const at::Tensor y = group->allreduce(x)->getFuture()->value().toTensorVector()[0];
    TORCH_CHECK(y.item<float>() == world_size * world_size * world_size);
  });
}

at::Tensor call_functional_op(const char* name, torch::jit::Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return arguments[0].toTensor();
}

TEST_P(TorchCalls, FunctionalCollectivesCompleteOnWaitTensor) {
  run_for_each_world_size(backend, [](const ProcessGroupPtr& group, int rank, int world_size) {
    const std::string& name = group->getGroupName();
    const at::Tensor gathered = call_functional_op("_c10d_functional::all_gather_into_tensor",
                                                   {make_rank_values(rank, 2), world_size, name});
    TORCH_CHECK(gathered.isnan().all().item<bool>(), "gathered must be NaN before wait_tensor");
    require_equal(call_functional_op("_c10d_functional::wait_tensor", {gathered}),
                  concatenate_rank_values(world_size, 2));
    TORCH_CHECK(c10d::get_work_registry_size() == 0,
                "the work registry has entries from an earlier run");
    call_functional_op("_c10d_functional::all_reduce", {make_rank_values(rank, 2), "sum", name});
  });
}

struct SumInBackward : torch::autograd::Function<SumInBackward> {
  static inline thread_local const ProcessGroupPtr* group = nullptr;

  static at::Tensor forward(torch::autograd::AutogradContext*, const at::Tensor& x) {
    return x.clone();
  }
  static Tensors backward(torch::autograd::AutogradContext*, const Tensors& gradients) {
    const at::Tensor sum = gradients[0].clone(at::MemoryFormat::Contiguous);
    all_reduce(*group, sum)->wait();
    return {sum};
  }
};

TEST_P(TorchCalls, CollectivesRunInBackwardAfterFailedRun) {
  const auto ranks = start_ranks(backend, [](const Rank& rank, const Payload&) {
    TORCH_CHECK(rank.global_rank != 2, "injected failure");
    SumInBackward::group = &rank.group;
    const at::Tensor x = at::ones({2}).requires_grad_();
    SumInBackward::apply(x).sum().backward();
    return Payload{.tensors = {x.grad()}};
  });
  const std::string text = ranks->run_as_coordinator([&] {
    EXPECT_EQ(ranks->run(2, {{}, {}}, {.first_rank = 1}).outcome, RunStatus::threw);
    return std::to_string(ranks->run(2, {{}, {}}, {}).results.at(1).tensors[0].sum().item<int>());
  });
  EXPECT_EQ(text, "4");
}

TEST_P(TorchCalls, SubgroupsAndSplitsUseRequestedRanks) {
  options.first_rank = 3;
  run(backend == Backend::mpi ? get_mpi_world_size() : 5, [](const Rank& rank) {
    const int group_rank = rank.group->getRank();
    EXPECT_EQ(rank.global_rank, group_rank + 3);
    const ProcessGroupPtr reversed = new_group(rank, {4, 3});
    ASSERT_EQ(static_cast<bool>(reversed), group_rank < 2);
    if (reversed) {
      const at::Tensor gathered = make_sentinel_tensor(2);
      all_gather(reversed, gathered, make_rank_values(group_rank, 1))->wait();
      require_equal(gathered, at::tensor({1000.0F, 0.0F}));
    }
    std::vector<int> same_parity_ranks;
    for (int r = group_rank % 2; r < rank.group->getSize(); r += 2) {
      same_parity_ranks.push_back(r);
    }
    const ProcessGroupPtr split_group = rank.group->splitGroup(same_parity_ranks, {}, {}, {}, {});
    const at::Tensor first = make_rank_values(group_rank, 1);
    broadcast(split_group, first, 0)->wait();
    require_equal(first, make_rank_values(group_rank % 2, 1));
  });
}

TEST_P(TorchCalls, NamedMeshAxesHaveSeparateGroups) {
  const int ulysses_size = backend == Backend::mpi ? get_mpi_world_size() / 2 : 3;
  run({{"ring", 2}, {"ulysses", ulysses_size}}, [=](const Rank& rank) {
    const at::Tensor along_ring = make_sentinel_tensor(2);
    all_gather(rank.axes.at("ring"), along_ring, make_rank_values(rank.global_rank, 1))->wait();
    const int ulysses_rank = rank.global_rank % ulysses_size;
    require_equal(along_ring, at::cat({make_rank_values(ulysses_rank, 1),
                                       make_rank_values(ulysses_rank + ulysses_size, 1)}));
    EXPECT_EQ(rank.axes.at("ulysses")->getRank(), ulysses_rank);
  });
}

}  // namespace
}  // namespace shardcheck::test
