#pragma once

#include <shardcheck/reference/attention.h>

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace shardcheck::test {

/// The arguments of one attention call.
struct Sample {
  AttentionShape shape;
  AttentionOptions options;
  at::Tensor q, k, v, dout;

  Problem make_problem() const { return {shape, options}; }
  AttentionResult run_kernel() const { return attention(make_problem(), q, k, v, dout); }
  AttentionResult run_naive() const { return attention_definition(make_problem(), q, k, v, dout); }

  /// Returns those of Q, K, V, the bias and the sinks that are defined.
  std::vector<at::Tensor*> list_differentiable_inputs();
};

/// Returns a sample with normally distributed fp64 inputs from `seed`.
Sample make_sample(const AttentionShape& shape, const AttentionOptions& options = {},
                   uint64_t seed = 0);

struct SampleLimits {
  int64_t max_seq_len = 40;
  int64_t max_head_dim = 20;
  /// Whether to vary dtypes and strides.
  bool vary_storage = true;
  bool require_rope = false;
  std::optional<Layout> layout;
};

/// Generates a sample with random options, from the seed that `check_property` set.
Sample generate_sample(const SampleLimits& limits = {});

/// Generates an integer in [low, high], from the seed that `check_property` set.
int64_t generate_int(int64_t low, int64_t high);

/// Runs `property` with the seeds 0 to `count` - 1, until an assertion fails. Reports that seed.
void check_property(int count, const std::function<void()>& property);

/// Returns whether the error is at most tolerance * max(1, max |expected|). Infinities must be
/// equal, and NaN is never close. An undefined tensor is close only to another undefined tensor.
testing::AssertionResult is_close(const at::Tensor& actual, const at::Tensor& expected,
                                  double tolerance = 1e-12);
testing::AssertionResult is_close(const AttentionResult& actual, const AttentionResult& expected,
                                  double tolerance = 1e-12);

/// Runs `test` once for each SIMD target that the kernel is built for and this CPU supports.
void for_each_simd_target(const std::function<void()>& test);

}  // namespace shardcheck::test
