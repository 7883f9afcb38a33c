#include "helpers.h"

#include <shardcheck/gtest/equivalence.h>
#include <shardcheck/strategies/reductions.h>

#include <ATen/ATen.h>

namespace shardcheck {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

/// y = x w, with the inner dimension sharded.
Equivalence row_parallel() {
  return {
      .name = "row-parallel",
      .sizes = {{"tokens", 1, 8}, {"inner", 1, 24}},
      .signature =
          [](const Case& c) {
            const int64_t inner = c.sizes.at("inner");
            return Signature{.inputs = {{"x", {c.sizes.at("tokens"), inner}, sharded(1)},
                                        {"w", {inner, 5}, sharded(0)}},
                             .outputs = {{"y", replicated()}}};
          },
      .single = [](const FunctionCall& in) { return NamedTensors{{"y", in["x"].mm(in["w"])}}; },
      .sharded =
          [](const RankCall& in) {
            return NamedTensors{{"y", strategies::all_reduce(in["x"].mm(in["w"]), in.group)}};
          },
  };
}

TEST(RowParallel, EqualsOneDevice) {
  EXPECT_TRUE(is_equivalent(row_parallel(), Case{.mesh = 4, .sizes = {{"inner", 10}}}));
}

using UnshardedFunction = std::function<at::Tensor(const FunctionCall&)>;
using ShardedFunction = std::function<at::Tensor(const RankCall&)>;
using SignatureEditor = std::function<void(Signature&)>;

/// Returns a function from "x", of shape [n, 4], to "y". Both are sharded on dimension 0.
Equivalence make_row_sharded(
    const UnshardedFunction& unsharded_function, const ShardedFunction& sharded_function,
    const SignatureEditor& edit_signature = [](Signature&) {}) {
  const auto make_signature = [=](const Case& c) {
    const Placement placement = sharded(0, {*c.partition});
    Signature signature = {{{"x", {c.sizes.at("n"), 4}, placement}}, {{"y", placement}}};
    edit_signature(signature);
    return signature;
  };
  return {
      .name = "rows",
      .sizes = {{"n", 1, 12}},
      .signature = make_signature,
      .single = [=](const FunctionCall& in) { return NamedTensors{{"y", unsharded_function(in)}}; },
      .sharded = [=](const RankCall& in) { return NamedTensors{{"y", sharded_function(in)}}; },
      .contract = {.dtypes = {at::kFloat}, .backward = true, .thread_safe = true}};
}

at::Tensor apply_sin(const FunctionCall& in) {
  return in["x"].sin();
}

Report check_case(const Equivalence& function, Case c = {.dtype = at::kFloat, .backward = true}) {
  return check_equivalent(function, {std::move(c)}, {.shrink = false});
}

std::string get_first_message(const Report& report) {
  return report.failures.empty() ? to_text(report) : report.failures[0].message;
}

TEST(Equivalence, CorrectFunctionPassesInEveryDtypeWithoutWarnings) {
  Equivalence function = row_parallel();
  function.contract.thread_safe = true;
  function.contract.dtypes = everything().dtypes;
  const Report report = check_equivalent(function);
  EXPECT_TRUE(report.ok()) << report;
  EXPECT_GE(report.cases, 100);
  EXPECT_THAT(report.notes, IsEmpty());
  EXPECT_THAT(report.not_tried, IsEmpty());
}

TEST(Equivalence, UnevenShardFaultIsShrunkAndHasFailureCondition) {
  const auto divide_by_global_size = [](const FunctionCall& in) { return in["x"] / in.size("n"); };
  const auto divide_by_scaled_local_size = [](const RankCall& in) {
    return in["x"] / (in["x"].size(0) * in.group->getSize());
  };
  const Report report =
      check_equivalent(make_row_sharded(divide_by_global_size, divide_by_scaled_local_size));
  ASSERT_EQ(report.verdict, Verdict::wrong);
  const Failure& failure = report.failures.back();
  EXPECT_EQ(failure.repro, "shardcheck run rows mesh=2 dtype=fp32 sizes.n=1") << report;
  EXPECT_THAT(failure.pattern, HasSubstr("sizes.n is not divisible by the world size"));
  EXPECT_THAT(failure.shards, ElementsAre("x [0, :]", "x [none, :]"));
}

TEST(Equivalence, ToleranceScalesWithDtype) {
  const auto check_with_scale = [](double factor, at::ScalarType dtype) {
    const auto apply_scaled_sin = [=](const RankCall& in) { return apply_sin(in) * factor; };
    return check_case(make_row_sharded(apply_sin, apply_scaled_sin), {.dtype = dtype}).verdict;
  };
  EXPECT_EQ(check_with_scale(1.002, at::kBFloat16), Verdict::pass);
  EXPECT_EQ(check_with_scale(1.25, at::kBFloat16), Verdict::wrong);
  EXPECT_EQ(check_with_scale(1.02, at::kHalf), Verdict::wrong);
  EXPECT_EQ(check_with_scale(1 + 1e-5, at::kFloat), Verdict::wrong);
  EXPECT_EQ(check_with_scale(1 + 1e-13, at::kDouble), Verdict::wrong);
}

TEST(Equivalence, Tf32ErrorPassesOnlyIfContractAllowsTf32) {
  // fp16 has as many mantissa bits as TF32.
  Equivalence function = make_row_sharded(
      apply_sin, [](const RankCall& in) { return in["x"].to(at::kHalf).to(at::kFloat).sin(); });
  EXPECT_EQ(check_case(function).verdict, Verdict::wrong);
  function.contract.precision.tf32 = true;
  EXPECT_EQ(check_case(function).verdict, Verdict::pass);
}

TEST(Equivalence, LargeRowDoesNotRaiseToleranceOfOtherRows) {
  const auto scale_first_row = [](const at::Tensor& x, const at::Tensor& row_indices) {
    return x * (row_indices.eq(0) * 1e6 + 1).unsqueeze(1);
  };
  const auto unsharded_function = [=](const FunctionCall& in) {
    return scale_first_row(in["x"], at::arange(12));
  };
  const auto sharded_function = [=](const RankCall& in) {
    return scale_first_row(in["x"], in.index("x", 0)) + 1e-3;
  };
  EXPECT_EQ(check_case(make_row_sharded(unsharded_function, sharded_function)).verdict,
            Verdict::wrong);
}

TEST(Equivalence, ExactTensorFailsOnRoundingError) {
  const auto copy_input = [](const FunctionCall& in) { return in["x"].clone(); };
  const auto copy_with_rounding = [](const RankCall& in) { return in["x"] / 3 * 3; };
  const auto require_exact_output = [](Signature& signature) { signature.outputs[0].exact = true; };
  const auto require_exact_grad = [](Signature& signature) {
    signature.inputs[0].exact_grad = true;
  };
  const Case c = {.dtype = at::kFloat, .backward = true, .sizes = {{"n", 200}}};
  const auto check_copy = [&](const ShardedFunction& copy, const SignatureEditor& edit_signature) {
    return check_case(make_row_sharded(copy_input, copy, edit_signature), c);
  };
  EXPECT_TRUE(check_copy(copy_input, require_exact_output).ok());
  EXPECT_TRUE(check_case(make_row_sharded(copy_input, copy_with_rounding), c).ok());
  EXPECT_THAT(get_first_message(check_copy(copy_with_rounding, require_exact_output)),
              HasSubstr("y is not exact"));
  EXPECT_THAT(get_first_message(check_copy(copy_with_rounding, require_exact_grad)),
              HasSubstr("x.grad is not exact"));

  const auto add_large_integer = [](const FunctionCall& in) { return in["x"].gt(0) + (1L << 60); };
  const auto add_next_integer = [=](const RankCall& in) { return add_large_integer(in) + 1; };
  EXPECT_TRUE(check_case(make_row_sharded(add_large_integer, add_large_integer)).ok());
  EXPECT_EQ(check_case(make_row_sharded(add_large_integer, add_next_integer)).verdict,
            Verdict::wrong);
}

TEST(Equivalence, WrongShapeNanMissingGradientAndWrongReplicaAreReported) {
  const auto get_message = [](const ShardedFunction& function, const auto&... edit_signature) {
    return get_first_message(check_case(make_row_sharded(apply_sin, function, edit_signature...)));
  };
  EXPECT_EQ(get_message([](const RankCall& in) { return apply_sin(in).t(); }),
            "y has shape [4, 6] on rank 0, expected [6, 4].");
  EXPECT_EQ(get_message([](const RankCall&) { return at::Tensor(); }),
            "y is missing from the result of rank 0.");
  EXPECT_THAT(get_message([](const RankCall& in) { return apply_sin(in) * NAN; }),
              HasSubstr("nan"));
  EXPECT_THAT(get_message([](const RankCall& in) { return apply_sin(in).detach(); }),
              HasSubstr("x.grad error is"));

  const auto add_rank = [](const RankCall& in) { return apply_sin(in) + in.group->getRank(); };
  const auto replicate_tensors = [](Signature& signature) {
    signature.inputs[0].placement = signature.outputs[0].placement = {};
  };
  EXPECT_THAT(get_message(add_rank, replicate_tensors), HasSubstr("on rank 1"));
}

TEST(Equivalence, CauseIsReportedOnlyIfConfirmed) {
  const auto get_cause = [](const ShardedFunction& sharded_function) {
    return check_case(make_row_sharded(apply_sin, sharded_function)).failures.at(0).cause;
  };
  EXPECT_EQ(get_cause([](const RankCall& in) { return apply_sin(in) * 2; }), "counted-per-rank");
  EXPECT_EQ(get_cause([](const RankCall& in) { return apply_sin(in) / 2; }), "averaged");
  EXPECT_EQ(get_cause([](const RankCall& in) { return apply_sin(in) * 3; }), "");
  const auto stripe_input = [](Signature& signature) {
    signature.inputs[0].placement = sharded(0, {Partition::striped});
  };
  EXPECT_THAT(get_first_message(check_case(make_row_sharded(apply_sin, apply_sin, stripe_input))),
              HasSubstr("wrong placement: expected shard(0), got shard(0,striped)"));
}

TEST(Equivalence, ShardPaddingAndExcludedValuesAreNotCompared) {
  const auto pad_with_nan = [](Signature& signature) { signature.inputs[0].fill = NAN; };
  EXPECT_TRUE(check_case(make_row_sharded(apply_sin, apply_sin, pad_with_nan),
                         {.mesh = 5, .partition = Partition::zigzag, .backward = true})
                  .ok());
  const auto zero_first_column = [](const RankCall& in) {
    return apply_sin(in) * at::arange(4).clamp_max(1);
  };
  const auto exclude_first_column = [](Signature& signature) {
    signature.outputs[0].judged = at::arange(4).gt(0);
  };
  EXPECT_TRUE(
      check_case(make_row_sharded(apply_sin, zero_first_column, exclude_first_column)).ok());
  EXPECT_FALSE(check_case(make_row_sharded(apply_sin, zero_first_column)).ok());
}

TEST(Equivalence, ExplicitGradientsAreCompared) {
  const auto check_with_gradient_scale = [](double factor) {
    Equivalence function = make_row_sharded(apply_sin, apply_sin);
    function.sharded = [=](const RankCall& in) {
      const at::Tensor x = in["x"].detach();
      return NamedTensors{{"y", x.sin()}, {"x.grad", in.dout("y", x) * x.cos() * factor}};
    };
    return check_case(function).verdict;
  };
  EXPECT_EQ(check_with_gradient_scale(1), Verdict::pass);
  EXPECT_EQ(check_with_gradient_scale(-1), Verdict::wrong);
}

TEST(Equivalence, VacuousComparisonProducesWarning) {
  const auto multiply_by_zero = [](const FunctionCall& in) { return in["x"] * 0; };
  EXPECT_THAT(check_case(make_row_sharded(multiply_by_zero, multiply_by_zero)).notes,
              Contains(HasSubstr("y is all zeros")));

  const auto add_mask_input = [](Signature& signature) {
    signature.inputs.push_back(
        {.name = "mask", .shape = {4}, .make = [](uint64_t) { return at::ones({4}, at::kBool); }});
  };
  const auto apply_mask = [](const FunctionCall& in) { return in["x"] * in["mask"]; };
  EXPECT_THAT(check_equivalent(make_row_sharded(apply_sin, apply_sin, add_mask_input)).notes,
              ElementsAre(HasSubstr("No output changes with mask")));
  EXPECT_THAT(check_case(make_row_sharded(apply_mask, apply_mask, add_mask_input)).notes,
              IsEmpty());

  const auto multiply_by_nan = [](const FunctionCall& in) { return in["x"] * NAN; };
  const Report nan_report = check_case(make_row_sharded(multiply_by_nan, apply_sin));
  EXPECT_EQ(nan_report.verdict, Verdict::skipped);
  EXPECT_THAT(nan_report.skipped, Contains(testing::Key(HasSubstr("no value to compare"))));
}

void expect_rejection(const Equivalence& function, const char* message,
                      at::ScalarType dtype = at::kFloat) {
  const auto run_check = [&] { check_case(function, {.dtype = dtype, .backward = true}); };
  EXPECT_THAT(run_check, throws_with_message(message));
}

TEST(Equivalence, RandomReferenceIsRejected) {
  const auto apply_dropout = [](const FunctionCall& in) { return at::dropout(in["x"], 0.5, true); };
  Equivalence function = make_row_sharded(apply_dropout, apply_dropout);
  expect_rejection(function, "`single` must be deterministic, got a random y");
  expect_rejection(function, "`single` must be deterministic", at::kBFloat16);
  function.truth = function.single;
  function.single = make_row_sharded(apply_sin, apply_sin).single;
  expect_rejection(function, "`truth` must be deterministic");
}

TEST(Equivalence, DtypeDependentReferenceIsRejected) {
  for (const double offset : {0.03, 3.0}) {
    const auto add_offset = [=](const FunctionCall& in) {
      return apply_sin(in) + (in.case_.dtype == at::kDouble ? offset : 0);
    };
    expect_rejection(make_row_sharded(add_offset, apply_sin), "differs between fp32 and fp64");
  }
}

TEST(Equivalence, ToleranceNearValuesIsRejected) {
  const auto amplify_error = [](const FunctionCall& in) { return (in["x"] * 1.1 * 30).sin(); };
  const Equivalence function = make_row_sharded(amplify_error, amplify_error);
  EXPECT_TRUE(check_case(function).ok());
  EXPECT_THAT([&] { check_case(function, {.dtype = at::kBFloat16}); },
              throws_with_message("the tolerance of y must be below 12.5% of its values"));
}

TEST(Equivalence, CancellingResultAndGradientPass) {
  const auto sum_softmax = [](const FunctionCall& in) { return in["x"].softmax(1).sum(1) - 1; };
  const auto sum_centered = [](const FunctionCall& in) {
    return (in["x"] - in["x"].mean(1, /*keepdim=*/true)).sum(1);
  };
  for (const at::ScalarType dtype : everything().dtypes) {
    const Case c = {.dtype = dtype, .backward = true};
    EXPECT_TRUE(check_case(make_row_sharded(sum_softmax, sum_softmax), c).ok()) << dtype;
    EXPECT_TRUE(check_case(make_row_sharded(sum_centered, sum_centered), c).ok()) << dtype;
  }
}

TEST(Equivalence, OutputWithoutComparedValueIsRejected) {
  const auto exclude_all = [](Signature& signature) {
    signature.outputs[0].judged = at::zeros({4}, at::kBool);
  };
  expect_rejection(make_row_sharded(apply_sin, apply_sin, exclude_all),
                   "y must have a value to compare");
}

TEST(Equivalence, DetachedInputIsRejectedUnlessItsDerivativeIsZero) {
  const auto detach_input = [](const FunctionCall& in) { return in["x"].detach().softmax(1); };
  expect_rejection(make_row_sharded(detach_input, detach_input), "x must have a gradient");
  const auto freeze_input = [](Signature& signature) {
    signature.inputs[0].differentiable = false;
  };
  EXPECT_TRUE(check_case(make_row_sharded(detach_input, detach_input, freeze_input)).ok());
  const auto apply_step = [](const FunctionCall& in) { return in["x"].gt(0).to(in.case_.dtype); };
  EXPECT_TRUE(check_case(make_row_sharded(apply_step, apply_step)).ok());
}

TEST(Equivalence, UndeclaredResultIsRejected) {
  for (const char* name : {"loss", "z.grad"}) {
    const auto return_extra_tensor = [=](const FunctionCall& in) {
      return NamedTensors{{"y", apply_sin(in)}, {name, in["x"].sum()}};
    };
    Equivalence function = make_row_sharded(apply_sin, apply_sin);
    function.sharded = return_extra_tensor;
    expect_rejection(function, "`sharded` must return only declared outputs");
    function.single = return_extra_tensor;
    expect_rejection(function, "`single` must return only declared outputs");
  }
}

TEST(Equivalence, UndeclaredParameterIsRejected) {
  const auto apply_parameter = [](const FunctionCall& in) {
    return apply_sin(in) * at::ones({4}, in.case_.dtype).requires_grad_();
  };
  expect_rejection(make_row_sharded(apply_parameter, apply_sin), "`single` must take its param");
  expect_rejection(make_row_sharded(apply_sin, apply_parameter), "`sharded` must take its param");

  // An anchor that only forces a backward pass has a zero gradient.
  const auto add_anchor = [](const RankCall& in) {
    return apply_sin(in) + at::ones({1}).requires_grad_() * 0;
  };
  EXPECT_TRUE(check_case(make_row_sharded(apply_sin, add_anchor)).ok());
}

TEST(Equivalence, UndefinedGradientIsWrongUnlessAnotherRankHasATerm) {
  const auto check_with_placement = [](const Placement& grad_placement) {
    const auto add_weight = [=](Signature& signature) {
      signature.inputs.push_back({"w", {4}, replicated(), grad_placement});
    };
    const auto use_weight = [](const FunctionCall& in) { return apply_sin(in) + in["w"] * 0; };
    const auto use_weight_on_rank_0 = [=](const RankCall& in) {
      return in.group->getRank() == 0 ? use_weight(in) : apply_sin(in);
    };
    return check_case(make_row_sharded(use_weight, use_weight_on_rank_0, add_weight));
  };
  EXPECT_THAT(get_first_message(check_with_placement(replicated())),
              HasSubstr("w.grad is undefined (None) on rank 1"));
  EXPECT_TRUE(check_with_placement(partial()).ok());
}

TEST(Equivalence, MaskValueDoesNotRaiseToleranceOfItsRow) {
  for (const double mask_value : {-1e4, -1e30, -std::numeric_limits<double>::max()}) {
    const auto apply_mask = [=](const FunctionCall& in) {
      const double min_value =
          in.case_.dtype == at::kDouble ? mask_value : std::numeric_limits<float>::lowest();
      return apply_sin(in).masked_fill(at::arange(4).eq(3), std::max(mask_value, min_value));
    };
    const auto add_error = [=](const RankCall& in) { return apply_mask(in) + 1e-3; };
    const auto get_verdict = [&](const ShardedFunction& function) {
      return check_case(make_row_sharded(apply_mask, function), {.dtype = at::kFloat}).verdict;
    };
    EXPECT_EQ(get_verdict(apply_mask), Verdict::pass) << mask_value;
    EXPECT_EQ(get_verdict(add_error), Verdict::wrong) << mask_value;
    EXPECT_EQ(get_verdict(apply_sin), Verdict::wrong) << mask_value;
  }
}

TEST(Equivalence, ModifiedInputAndWrongOutputDtypeAreReported) {
  const auto zero_input = [](const FunctionCall& in) {
    at::Tensor y = apply_sin(in);
    in["x"].zero_();
    return y;
  };
  const Case c = {.dtype = at::kFloat};
  EXPECT_THAT(get_first_message(check_case(make_row_sharded(apply_sin, zero_input), c)),
              HasSubstr("The input x is modified on rank 0"));
  EXPECT_TRUE(check_case(make_row_sharded(zero_input, zero_input), c).ok());
  const auto upcast_output = [](const RankCall& in) { return apply_sin(in).to(at::kDouble); };
  EXPECT_EQ(get_first_message(check_case(make_row_sharded(apply_sin, upcast_output))),
            "y has dtype Double on rank 0, expected Float.");
}

TEST(Equivalence, StridedContractMakesInputsAndDoutNonContiguous) {
  const auto ignore_strides = [](const at::Tensor& x) {
    return x.as_strided(x.sizes(), {4, 1}, 0);
  };
  const auto misread_input = [=](const RankCall& in) { return ignore_strides(in["x"]).sin(); };
  const auto misread_dout = [=](const RankCall& in) {
    at::Tensor y = apply_sin(in);
    if (y.requires_grad()) {
      y.register_hook(ignore_strides);
    }
    return y;
  };
  const auto get_verdict = [](const ShardedFunction& sharded_function, bool is_strided) {
    Equivalence function = make_row_sharded(apply_sin, sharded_function);
    function.contract.strided = is_strided;
    function.meshes = {2};
    return check_equivalent(function, Sweep::quick, {.shrink = false}).verdict;
  };
  EXPECT_EQ(get_verdict(apply_sin, true), Verdict::pass);
  EXPECT_EQ(get_verdict(misread_input, false), Verdict::pass);
  EXPECT_EQ(get_verdict(misread_input, true), Verdict::wrong);
  EXPECT_EQ(get_verdict(misread_dout, true), Verdict::wrong);
}

TEST(Equivalence, ContractFieldWithoutEffectIsRejected) {
  Equivalence function = make_row_sharded(apply_sin, apply_sin);
  function.contract.length_multiple = 2;
  expect_rejection(function, "contract.length_multiple must not be set");
  function.takes_sequences = true;
  EXPECT_NO_THROW(make_check_target(function));
  function.contract.precision.narrow_sums = 0;
  expect_rejection(function, "contract.precision must not be set");
}

TEST(Equivalence, SizeConstraintRestrictsSweepAndAllowsRejection) {
  Equivalence function = make_row_sharded(apply_sin, [](const RankCall& in) {
    TORCH_CHECK(in.size("n") % in.group->getSize() == 0, "n must be divisible by world_size");
    return apply_sin(in);
  });
  const Case uneven_case = {.sizes = {{"n", 3}}};
  EXPECT_EQ(check_case(function, uneven_case).verdict, Verdict::crashed);
  function.sizes[0].divides_by = "";
  EXPECT_EQ(check_case(function, uneven_case).verdict, Verdict::refused);
  const Report report = check_equivalent(function);
  EXPECT_TRUE(report.ok() && report.refused == 0) << report;
  function.contract.refuses_others = true;
  EXPECT_GT(check_equivalent(function).refused, 0);
}

TEST(Equivalence, InvalidInputIsRejected) {
  const Equivalence function = make_row_sharded(apply_sin, apply_sin);
  const auto expect_error = [&](const Case& c, const char* message) {
    EXPECT_THAT([&] { check_case(function, c); }, throws_with_message(message));
  };
  expect_error({.sizes = {{"m", 3}}}, "has no size 'm'; did you mean 'n'");
  expect_error({.sizes = {{"n", -1}}}, "sizes.n must be in [0, 67108864], got -1");
  expect_error({.mask = {.causal = true}}, "mask must not be set, because rows");
  expect_error({.heads = 8}, "heads must not be set, because rows");
  EXPECT_THAT([] { make_check_target(Equivalence()); },
              throws_with_message("must set `signature`"));
  const auto shard_invalid_dim = [](Signature& signature) {
    signature.inputs[0].placement = sharded(2);
  };
  EXPECT_THAT([&] { check_equivalent(make_row_sharded(apply_sin, apply_sin, shard_invalid_dim)); },
              throws_with_message("x: placement: dim must be a dimension of shape"));
  const auto read_unknown_input = [](const FunctionCall& in) { return in["z"]; };
  EXPECT_THAT(get_first_message(check_case(make_row_sharded(read_unknown_input, apply_sin))),
              HasSubstr("The unsharded implementation failed: unknown input 'z'"));
  const auto enlarge_input = [](Signature& signature) {
    signature.inputs[0].shape = {1 << 24, 1 << 24};
  };
  EXPECT_EQ(check_case(make_row_sharded(apply_sin, apply_sin, enlarge_input)).verdict,
            Verdict::skipped);
}

}  // namespace
}  // namespace shardcheck
