#pragma once

#include <shardcheck/reference/attention.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace shardcheck::benchmarks {

enum class MaskPattern {
  full,
  causal,
  /// Causal, with a window of seq_len / 8.
  window,
  /// Causal, with packed sequences of unequal lengths.
  documents,
  /// Causal, in eight chunks.
  chunked,
  /// Causal, with a bidirectional prefix of seq_len / 4.
  prefix,
  /// A key mask that masks a random 10% of the keys.
  key_mask,
  /// A boolean mask that masks a random 10% of the scores.
  dense,
  /// An additive bias of shape [heads, seq_len, seq_len].
  bias,
  /// Causal, with ALiBi.
  alibi
};

/// The parameters of one comparison with PyTorch.
struct BenchmarkConfig {
  MaskPattern pattern = MaskPattern::full;
  int64_t seq_len = 0;
  int64_t heads = 8;
  int64_t head_dim = 64;
  bool backward = false;
  int64_t document_count = 8;

  std::string get_name() const;
};

/// Seeded inputs in the `thd` layout. They are fp64, with values representable in bf16.
struct Workload {
  explicit Workload(const BenchmarkConfig& config);

  Problem make_problem() const { return {attention_shape(Layout::thd, q, k, v), options}; }
  AttentionResult run_reference() const { return attention(q, k, v, options, dout); }

  /// Returns a copy with bf16 inputs.
  Workload to_bf16() const;
  /// Returns a copy whose q, k and v are slices of one tensor, as after a fused QKV projection.
  Workload to_strided() const;

  /// Counts two FLOPs per multiply-add over the scores in range: QK and PV, and four more matmuls
  /// in the backward pass. Excludes exp and recomputation.
  double count_flops() const;

  BenchmarkConfig config;
  AttentionOptions options;
  at::Tensor q, k, v, dout;
};

/// Computes a workload with PyTorch. Returns each kernel call's output, in token order, as
/// [1, heads, seq_len, head_dim].
using BaselineFunction = std::function<std::vector<at::Tensor>()>;

/// Returns the candidates for PyTorch's fastest method. They call its CPU flash kernel directly,
/// bypassing autograd, with precomputed masks and slices, and do not concatenate their outputs.
std::vector<BaselineFunction> make_baselines(const Workload& workload);

}  // namespace shardcheck::benchmarks
