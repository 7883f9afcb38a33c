#include "rank_helpers.h"

#include <shardcheck/distributed/partition.h>
#include <shardcheck/strategies/padding_hook.h>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <functional>
#include <string>
#include <utility>

namespace shardcheck::strategies {
namespace {

constexpr int64_t hidden_size = 4;

/// Gathers all ranks' equal shards along an axis.
using GatherFunction = std::function<at::Tensor(const at::Tensor&, int64_t axis)>;

at::Tensor gather_identity(const at::Tensor& x, int64_t /*axis*/) {
  return x;
}

GatherFunction make_gather(const ProcessGroupPtr& group) {
  return [group](const at::Tensor& x, int64_t axis) {
    return all_gather(x, group, {axis, SplitSizes(group->getSize(), x.size(axis))});
  };
}

/// Applies two attention layers with RoPE and no padding logic; the second propagates any NaN from
/// padding to valid tokens. `x`: [batch, local_len, hidden_size]; `angles`: [local_len, pairs];
/// `mask`: boolean or additive, broadcastable to [batch, local_len, global_len].
at::Tensor apply_layers(at::Tensor x, const at::Tensor& angles, const at::Tensor& mask,
                        const GatherFunction& gather) {
  for (int layer = 0; layer < 2; ++layer) {
    const auto halves = x.chunk(2, -1);
    const at::Tensor q = at::cat({halves[0] * angles.cos() - halves[1] * angles.sin(),
                                  halves[0] * angles.sin() + halves[1] * angles.cos()},
                                 -1);
    at::Tensor scores = q.matmul(gather(q, 1).mT());
    if (mask.defined()) {
      scores = mask.is_floating_point() ? scores + mask : scores.masked_fill(~mask, -INFINITY);
    }
    x = x + scores.softmax(-1).matmul(gather(x, 1));
  }
  return x;
}

NamedTensors run_one_stream(NamedTensors tensors, const GatherFunction& gather) {
  return {{"y", apply_layers(tensors["x"], tensors["angles"], tensors["mask"], gather)}};
}

/// Attends over text and image with one softmax. The masks are sharded and gathered with the keys.
NamedTensors run_two_streams(NamedTensors tensors, const GatherFunction& gather) {
  const at::Tensor mask =
      gather(at::cat({tensors["text_mask"], tensors["image_mask"]}, 1), 1).unsqueeze(1);
  const at::Tensor y =
      apply_layers(at::cat({tensors["text"], tensors["image"]}, 1),
                   at::cat({tensors["text_angles"], tensors["image_angles"]}), mask, gather);
  const auto streams = y.split_with_sizes({tensors["text"].size(1), tensors["image"].size(1)}, 1);
  return {{"text", streams[0]}, {"image", streams[1]}};
}

class PaddingHook : public testing::Test {
 protected:
  at::Tensor generate_normal(at::IntArrayRef sizes) {
    return at::randn(sizes, generator_, at::kDouble);
  }

  /// Returns a random boolean mask in which key 0 is never masked.
  at::Tensor generate_mask(at::IntArrayRef sizes) {
    const at::Tensor mask = generate_normal(sizes) > 0;
    mask.select(-1, 0).fill_(true);
    return mask;
  }

  NamedTensors make_inputs(int64_t length) {
    return {{"x", generate_normal({2, length, hidden_size})},
            {"angles", generate_normal({length, hidden_size / 2})}};
  }

  template <class Model>
  static void expect_matches_unsharded(Model run_model, const PaddingPlan& plan,
                                       const NamedTensors& inputs) {
    const NamedTensors expected = run_model(inputs, gather_identity);
    for (const int world_size : {1, 2, 3, 8}) {
      const RunResult run = run_on_threads(world_size, [&](const ProcessGroupPtr& group) {
        const ModelFunction model = [&](const NamedTensors& tensors) {
          return run_model(tensors, make_gather(group));
        };
        const NamedTensors actual = call_padded(model, plan, group, inputs);
        for (const auto& [name, tensor] : expected) {
          ASSERT_EQ(actual.at(name).sizes(), tensor.sizes());
          EXPECT_TRUE(actual.at(name).allclose(tensor, 1e-11, 1e-11))
              << name << " on " << world_size;
        }
      });
      EXPECT_EQ(run.outcome, RunStatus::completed) << run.message;
    }
  }

  PaddingPlan plan_ = {.inputs = {{"x", 1},
                                  {"angles", 0},
                                  {"mask", -1, "tokens", Held::whole, Fill::hidden},
                                  {"mask", -2, "tokens", Held::split, Fill::visible}},
                       .outputs = {{"y", 1}}};

 private:
  at::Generator generator_ = at::detail::createCPUGenerator(1);
};

TEST_F(PaddingHook, MissingMaskIsCreated) {
  plan_.inputs.pop_back();
  for (const int64_t length : {1, 5, 6, 9}) {
    expect_matches_unsharded(run_one_stream, plan_, make_inputs(length));
  }
}

TEST_F(PaddingHook, DocumentedExampleMatchesUnsharded) {
  const at::Tensor x = generate_normal({2, 5, hidden_size});
  const at::Tensor angles = generate_normal({5, hidden_size / 2});
  const RunResult run = run_on_threads(3, [&](const ProcessGroupPtr& group) {
    const ModelFunction model = [&](const NamedTensors& tensors) {
      return NamedTensors{{"y", apply_layers(tensors.at("x"), tensors.at("angles"),
                                             tensors.at("mask").unsqueeze(1), make_gather(group))}};
    };
    const PaddingPlan plan = {
        .inputs = {{"x", 1},       // [batch, tokens, hidden_size]
                   {"angles", 0},  // [tokens, pairs]
                   {.tensor = "mask", .axis = 1, .held = Held::whole, .fill = Fill::hidden}},
        .outputs = {{"y", 1}}};
    const at::Tensor y = call_padded(model, plan, group, {{"x", x}, {"angles", angles}}).at("y");
    EXPECT_TRUE(y.allclose(apply_layers(x, angles, at::Tensor(), gather_identity), 1e-11, 1e-11));
  });
  EXPECT_EQ(run.outcome, RunStatus::completed) << run.message;
}

TEST_F(PaddingHook, KeyMasksDenseMasksAndBiasesArePadded) {
  for (const at::Tensor& mask :
       {generate_mask({2, 1, 7}), generate_mask({2, 7, 7}), generate_normal({7, 7})}) {
    NamedTensors inputs = make_inputs(7);
    inputs["mask"] = mask;
    expect_matches_unsharded(run_one_stream, plan_, inputs);
  }
}

TEST_F(PaddingHook, TwoSequencesArePaddedIndependently) {
  PaddingPlan plan;
  NamedTensors inputs;
  for (const auto& [name, length] : {std::pair<std::string, int>{"text", 5}, {"image", 11}}) {
    plan.inputs.push_back({name, 1, name});
    plan.inputs.push_back({name + "_angles", 0, name});
    plan.inputs.push_back({name + "_mask", 1, name, Held::split, Fill::hidden});
    plan.outputs.push_back({name, 1, name});
    inputs[name] = generate_normal({2, length, hidden_size});
    inputs[name + "_angles"] = generate_normal({length, hidden_size / 2});
    inputs[name + "_mask"] = generate_mask({2, length});
  }
  expect_matches_unsharded(run_two_streams, plan, inputs);
}

TEST_F(PaddingHook, PreshardedInputGivesCorrectOutputAndGradient) {
  NamedTensors inputs = make_inputs(6);
  const at::Tensor dy = generate_normal({2, 6, hidden_size});
  const at::Tensor y =
      apply_layers(inputs["x"].requires_grad_(), inputs["angles"], at::Tensor(), gather_identity);
  const at::Tensor dx = torch::autograd::grad({y}, {inputs["x"]}, {dy})[0];

  const SplitSizes sizes = {1, 0, 5};
  plan_.inputs[0].held = plan_.outputs[0].held = Held::shard;
  plan_.shard_sizes["tokens"] = sizes;
  const RunResult run = run_on_threads(3, [&](const ProcessGroupPtr& group) {
    const auto get_local_shard = [&](const at::Tensor& global) {
      return global.detach().split_with_sizes(sizes, 1)[group->getRank()].clone();
    };
    const ModelFunction model = [&](const NamedTensors& tensors) {
      return run_one_stream(tensors, make_gather(group));
    };
    const at::Tensor x = get_local_shard(inputs.at("x")).requires_grad_();
    const at::Tensor actual =
        call_padded(model, plan_, group, {{"x", x}, {"angles", inputs.at("angles")}}).at("y");
    EXPECT_TRUE(actual.allclose(get_local_shard(y), 1e-11, 1e-11));
    EXPECT_TRUE(torch::autograd::grad({actual}, {x}, {get_local_shard(dy)})[0].allclose(
        get_local_shard(dx), 1e-11, 1e-11));
  });
  EXPECT_EQ(run.outcome, RunStatus::completed) << run.message;
}

TEST_F(PaddingHook, GlobalTensorKeepsIndicesAndIsTrimmed) {
  const PaddingPlan plan = {.inputs = {{"ids", 0, "tokens", Held::whole, Fill::no_token},
                                       {"cos", 0, "tokens", Held::split, Fill::one}},
                            .outputs = {{"ids", 0, "tokens", Held::whole}}};
  const RunResult run = run_on_threads(4, [&](const ProcessGroupPtr& group) {
    const ModelFunction model = [&](const NamedTensors& tensors) {
      EXPECT_TRUE(tensors.at("ids").equal(to_index_tensor({0, 1, 2, 3, 4, -1, -1, -1})));
      EXPECT_TRUE(tensors.at("cos").equal(
          to_index_tensor({0, 0, 0, 0, 0, 1, 1, 1}).view({4, 2})[group->getRank()]));
      return tensors;
    };
    const NamedTensors tensors = {{"ids", at::arange(5)}, {"cos", at::zeros({5}, at::kLong)}};
    EXPECT_TRUE(call_padded(model, plan, group, tensors).at("ids").equal(at::arange(5)));
  });
  EXPECT_EQ(run.outcome, RunStatus::completed) << run.message;
}

TEST_F(PaddingHook, PlanMismatchErrorNamesTheTensor) {
  const auto get_error = [&](const NamedTensors& inputs) {
    const ModelFunction identity = [](const NamedTensors& tensors) { return tensors; };
    const auto body = [&](const auto& group) { call_padded(identity, plan_, group, inputs); };
    return run_on_threads(2, body).message;
  };
  using testing::HasSubstr;
  const at::Tensor x = generate_normal({2, 5, hidden_size});
  EXPECT_THAT(get_error({{"x", x}}), HasSubstr("inputs must contain 'angles'"));
  EXPECT_THAT(get_error({{"x", x}, {"angles", generate_normal({4, 2})}}),
              HasSubstr("'angles' must have size 5 on axis 0 (sequence 'tokens'), got 4"));
  EXPECT_THAT(get_error({{"x", generate_normal({5})}}),
              HasSubstr("axis of 'x' must be in [-1, 0], got 1"));
  EXPECT_THAT(get_error(make_inputs(4)), HasSubstr("outputs must contain 'y'"));
  plan_.inputs[0].held = Held::shard;
  EXPECT_THAT(get_error(make_inputs(4)), HasSubstr("shard_sizes must have 2 sizes"));
}

}  // namespace
}  // namespace shardcheck::strategies
