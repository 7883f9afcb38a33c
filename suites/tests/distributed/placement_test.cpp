#include "../layers/helpers.h"

#include <shardcheck/distributed/reshape.h>
#include <shardcheck/placement_format.h>
#include <shardcheck/reshape_rule.h>

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>
#include <gmock/gmock.h>

namespace shardcheck {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using TensorShape = std::vector<int64_t>;

Mesh make_mesh(int context_size, int tensor_size) {
  return {{"context", context_size}, {"tensor", tensor_size}};
}

at::Tensor make_index_tensor(const TensorShape& shape) {
  return at::arange(c10::multiply_integers(shape)).view(shape);
}

std::vector<at::Tensor> make_shards(const Sharding& sharding, const at::Tensor& global_tensor) {
  std::vector<at::Tensor> shards(sharding.mesh().size());
  for (int rank = 0; rank < sharding.mesh().size(); ++rank) {
    shards[rank] = sharding.shard(global_tensor, rank, /*fill=*/-1);
  }
  return shards;
}

TEST(Placement, ShardsMatchLibTorchSplits) {
  const at::Tensor x = make_index_tensor({2, 3 * 5 * 2});
  for (int world_size = 1; world_size <= 7; ++world_size) {
    for (int rank = 0; rank < world_size; ++rank) {
      const auto make_shard = [&](const ShardSpec& spec) {
        return Sharding({2, 30}, sharded(-1, spec), world_size).shard(x, rank);
      };
      EXPECT_TRUE(make_shard({}).equal(x.tensor_split(world_size, 1)[rank]));
      EXPECT_TRUE(make_shard({.outer = 3, .inner = 2})
                      .equal(x.view({2, 3, 5, 2}).tensor_split(world_size, 2)[rank].flatten(1)));
      const auto chunks = x.chunk(world_size, 1);
      EXPECT_TRUE(make_shard({Partition::chunk})
                      .equal(rank < chunks.size() ? chunks[rank] : x.slice(1, 30)));
      const Sharding sharding({2, 30}, sharded(1, {Partition::striped}), world_size);
      EXPECT_TRUE(to_index_tensor(sharding.elements(rank))
                      .equal(x.slice(1, rank, 30, world_size).flatten()));
    }
  }
}

TEST(Placement, NestedAxesShardTheSameDimension) {
  const Placement placement = sharded("context", 0, {Partition::zigzag}) + sharded("tensor", 0);
  const Sharding x({7}, placement, make_mesh(2, 3));
  EXPECT_THAT(x.index_map(0, 0), ElementsAre(0, 1));
  EXPECT_THAT(x.index_map(1, 0), ElementsAre(6));
  EXPECT_THAT(x.index_map(2, 0), ElementsAre(padding_index));
  EXPECT_THAT(x.index_map(3, 0), ElementsAre(2, 3));
  EXPECT_EQ(format_shard(x, 2), "[.]");
}

TEST(Placement, EveryReplicaReassemblesGlobalTensor) {
  const at::Tensor global_tensor = at::randn({5, 12}).to(at::kBFloat16);
  for (const char* text :
       {"replicate", "partial", "shard(0,padded)", "tensor:shard(1,zigzag,inner=4)",
        "context:partial+tensor:shard(0)", "context:shard(1,inner=6)+tensor:shard(1,outer=2)",
        "tensor:shard(0,chunk)+context:shard(0,striped)", "context:partial+tensor:partial",
        "tensor:shard(0,owners=2:2:0:2:0)", "context:partial"}) {
    const Sharding sharding({5, 12}, parse_placement(text), make_mesh(2, 3));
    EXPECT_EQ(to_text(sharding.placement()), text);
    const std::vector<at::Tensor> shards = make_shards(sharding, global_tensor);
    size_t rank_count = 0;
    for (size_t replica = 0; replica < sharding.replicas().size(); ++replica) {
      EXPECT_TRUE(sharding.reassemble(shards, replica).equal(global_tensor)) << text;
      rank_count += sharding.replicas()[replica].size();
    }
    EXPECT_EQ(rank_count, 6) << text;
  }
}

TEST(Placement, PartialSumHasNonzeroTermOnEveryRank) {
  for (const at::Tensor& term : make_shards({{64}, partial(), 4}, at::ones({64}))) {
    EXPECT_THAT(term.sum().item<double>(), testing::AllOf(testing::Gt(0), testing::Lt(32)));
  }
}

// These views are contiguous, but their memory differs from their logical values.
TEST(Placement, ConjugateAndNegativeViewsAreShardedByValue) {
  const at::Tensor real = at::arange(1, 5, at::kFloat);
  const std::vector<IndexMap> maps = index_maps(Partition::balanced, 4, 2);
  const Sharding sharding({4}, sharded(0), 2);
  for (const at::Tensor& global_tensor : {at::complex(real, real).conj(), at::_neg_view(real)}) {
    const std::vector<at::Tensor> shards = global_tensor.chunk(2);
    EXPECT_TRUE(take_rows(global_tensor, 0, maps[1]).equal(shards[1]));
    EXPECT_TRUE(gather_rows(shards, 0, maps, 4).equal(global_tensor));
    EXPECT_TRUE(sharding.reassemble(shards).equal(global_tensor));
  }
}

TEST(Placement, InvalidPlacementsAreRejected) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {"shard(2)", "dim must be a dimension of shape [4, 6], got 2"},
           {"data:shard(0)", "no axis named 'data'"},
           {"shard(1,outer=4)", "must factor as [4, n, 1], got 6"},
           {"shard(1,inner=0)", "must factor as"},
           {"tensor:shard(0)+tensor:partial", "used twice"},
           {"shard(0)+tensor:partial", "must name its mesh axis"},
           {"tensor:shard(0,owners=0:1:2:0)", "owner must be in [0, 1], got 2"},
           {"context:shard(1,zigzag)+tensor:shard(1,outer=2)", "shard padding"},
           {"shard(x)", "must have an integer"},
           {"shard(0,zigzig)", "zigzag"},
           {"split(0)", "shard(DIMENSION)"}}) {
    EXPECT_THAT([&] { Sharding({4, 6}, parse_placement(text), make_mesh(2, 2)); },
                throws_with_message(message));
  }
  EXPECT_THAT([] { Sharding({int64_t{1} << 40}, sharded(0), 2); },
              throws_with_message("must have at most 67108864 blocks"));
  const std::vector shards = {at::ones({2}), at::ones({2})};
  EXPECT_THAT([&] { Sharding({3}, sharded(0), 2).reassemble(shards); },
              throws_with_message("shards[1] must have shape [1], got [2]"));
}

/// Returns the propagated placement as text, after verifying it against local reshapes. Returns the
/// reason instead if there is no placement.
std::string propagate_reshape(const TensorShape& from, const char* placement, const TensorShape& to,
                              const Mesh& mesh) {
  const Sharding source(from, parse_placement(placement), mesh);
  const ReshapeResult result = reshaped(source, to);
  if (!result.placement) {
    return result.reason;
  }
  const Sharding target(resolve_shape(from, to), *result.placement, mesh);
  std::vector<at::Tensor> shards = make_shards(source, make_index_tensor(from));
  for (int rank = 0; rank < mesh.size(); ++rank) {
    shards[rank] = shards[rank].reshape(target.local_shape(rank));
  }
  EXPECT_TRUE(target.reassemble(shards).equal(make_index_tensor(target.shape())));
  return to_text(*result.placement);
}

TEST(Reshape, PropagatesThroughSplitsAndMerges) {
  EXPECT_EQ(propagate_reshape({2, 24}, "shard(1)", {2, 4, 6}, 2), "shard(1)");
  EXPECT_EQ(propagate_reshape({2, 4, 6}, "shard(1)", {2, -1}, 2), "shard(1)");
  EXPECT_EQ(propagate_reshape({4, 3, 5}, "shard(0)", {60}, 4), "shard(0)");
  EXPECT_EQ(propagate_reshape({60}, "shard(0)", {4, 3, 5}, 4), "shard(0)");
  EXPECT_EQ(propagate_reshape({2, 3, 4, 5}, "shard(2)", {6, 20}, 2), "shard(1)");
  EXPECT_EQ(propagate_reshape({4, 6}, "shard(0)", {6, 4}, 2), "shard(0)");
  EXPECT_EQ(propagate_reshape({4, 6}, "partial", {24}, 2), "partial");
}

TEST(Reshape, PropagatesStridedUnevenAndSingletonShards) {
  EXPECT_EQ(propagate_reshape({6, 4}, "shard(1)", {24}, 2), "shard(0,outer=6)");
  EXPECT_EQ(propagate_reshape({24}, "shard(0,outer=6)", {6, 4}, 2), "shard(1)");
  EXPECT_EQ(propagate_reshape({5, 4}, "shard(0)", {20}, 2), "shard(0,inner=4)");
  EXPECT_EQ(propagate_reshape({60}, "shard(0,outer=3,inner=4)", {3, 5, 4}, 4), "shard(1)");
  EXPECT_EQ(propagate_reshape({1, 6, 1}, "shard(1)", {1, 1, 2, 3}, 2), "shard(2)");
  EXPECT_EQ(propagate_reshape({1, 6}, "shard(0)", {6}, 2), "shard(0,inner=6)");
  EXPECT_EQ(propagate_reshape({7, 2}, "shard(0,zigzag)", {14}, 2), "shard(0,zigzag,inner=2)");
  EXPECT_EQ(propagate_reshape({6}, "shard(0,padded)", {3, 2}, 4), "shard(0,padded)");
  EXPECT_EQ(propagate_reshape({0, 4}, "shard(1)", {4, 0}, 2), "replicate");
}

TEST(Reshape, PropagatesTwoMeshAxes) {
  const char* nested = "context:shard(0)+tensor:shard(0)";
  EXPECT_EQ(propagate_reshape({24}, nested, {2, 3, 4}, make_mesh(2, 3)),
            "context:shard(0)+tensor:shard(1)");
  EXPECT_EQ(propagate_reshape({2, 3, 4}, "context:shard(0)+tensor:shard(1)", {24}, make_mesh(2, 3)),
            nested);
  EXPECT_EQ(propagate_reshape({3, 5, 12}, "context:shard(1)+tensor:shard(2)", {15, 3, 4},
                              make_mesh(2, 3)),
            "context:shard(0,outer=3)+tensor:shard(1)");
}

TEST(Reshape, ReportsWhyCommunicationIsRequired) {
  EXPECT_THAT(propagate_reshape({6}, "shard(0)", {3, 2}, 2),
              HasSubstr("at element 3, inside a slice of 2 elements along dimension 0"));
  EXPECT_THAT(propagate_reshape({2, 12}, "tensor:shard(1)", {2, 2, 6}, make_mesh(1, 4)),
              HasSubstr("dimension 1 over tensor has a shard boundary at element 3"));
  EXPECT_THAT(propagate_reshape({6}, "shard(0,padded)", {2, 3}, 4), HasSubstr("shard padding"));
  EXPECT_THAT([] { reshaped({{6}, sharded(0), 2}, {4, -1}); },
              throws_with_message("the 6 elements of [6]"));
  EXPECT_THAT([] { reshaped({{6}, sharded(0), 2}, {-1, -1}); },
              throws_with_message("got [-1, -1]"));
}

TEST(Reshape, HugeShapeNeedsNoPerElementMemory) {
  const Sharding x({1 << 20, 96, 1 << 14}, sharded(1), 8);
  const Sharding flat({int64_t{96} << 34}, reshaped(x, {-1}).placement.value(), 8);
  EXPECT_THAT(flat.local_shape(7), ElementsAre(int64_t{12} << 34));
}

void expect_no_counterexample(const ReshapeSweep& sweep) {
  const auto counterexample = check_reshape_rule(
      [](const Sharding& from, const TensorShape& to) { return reshaped(from, to).placement; },
      sweep);
  EXPECT_FALSE(counterexample) << counterexample->message;
}

TEST(ReshapeRule, MatchesBruteForceUpTo48ElementsIn4Dimensions) {
  expect_no_counterexample({.max_elements = 48,
                            .max_dims = 4,
                            .partitions = {Partition::balanced, Partition::chunk},
                            .strided = true,
                            .complete = true});
}

TEST(ReshapeRule, MatchesBruteForceForEveryPartitionAndTwoMeshAxes) {
  const std::vector all_partitions = {Partition::balanced, Partition::chunk, Partition::padded,
                                      Partition::zigzag, Partition::striped};
  expect_no_counterexample(
      {.max_elements = 24, .partitions = all_partitions, .strided = true, .complete = true});
  expect_no_counterexample(
      {.max_elements = 12,
       .meshes = {make_mesh(2, 2), make_mesh(2, 3)},
       .partitions = {Partition::balanced, Partition::chunk, Partition::striped},
       .strided = true,
       .complete = true});
  expect_no_counterexample(
      {.max_elements = 12, .meshes = {make_mesh(2, 2)}, .partitions = all_partitions});
}

TEST(ReshapeRule, WrongRuleYieldsSmallestCounterexample) {
  const ReshapeRule shard_inner_dim = [](const Sharding& from, const std::vector<int64_t>& shape) {
    const bool is_split = from.shape().size() == 1 && shape.size() == 2;
    const bool is_divisible = shape.back() % from.mesh().size() == 0;
    return is_split && is_divisible ? std::optional(sharded(1)) : std::nullopt;
  };
  const auto counterexample = check_reshape_rule(shard_inner_dim);
  ASSERT_TRUE(counterexample);
  EXPECT_EQ(counterexample->message,
            "For [4] as shard(0) on 2 ranks, reshaped to [2, 2], the rule returns shard(1), under "
            "which rank 0 would own elements 0 2, but it owns 0 1.\n"
            "The expected placement is shard(0).\n"
            "shardcheck plan mesh=2 reshape.from=4 reshape.to=2,2");
}

TEST(ReshapeRule, ReportsRejectionsInvalidPlacementsAndExceptions) {
  const auto get_message = [](const ReshapeRule& rule, bool complete = false) {
    return check_reshape_rule(rule, {.complete = complete}).value().message;
  };
  const ReshapeRule reject_all = [](const Sharding&, const TensorShape&) { return std::nullopt; };
  EXPECT_THAT(get_message(reject_all, /*complete=*/true),
              HasSubstr("returns no placement, but shard(0) is valid"));
  EXPECT_THAT([&] { check_reshape_rule(reject_all, {.max_elements = 4}); },
              throws_with_message("nothing was compared"));
  EXPECT_THAT(get_message([](const Sharding&, const TensorShape&) { return sharded(5); }),
              HasSubstr("invalid"));
  EXPECT_THAT(get_message([](const Sharding&, const TensorShape&) { return partial(); }),
              HasSubstr("cannot produce a partial sum"));
  EXPECT_THAT(
      get_message([](const Sharding&, const TensorShape& shape) { return sharded(shape.at(9)); }),
      HasSubstr("the rule throws"));
}

}  // namespace
}  // namespace shardcheck
