#pragma once

#include <shardcheck/distributed/trace.h>

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace shardcheck {

enum class Backend {
  threads,    ///< The simulated mesh, one thread per rank.
  processes,  ///< The simulated mesh, one forked process per rank.
  mpi,        ///< MPI, on the processes that `mpiexec` started.
  nccl,       ///< LibTorch's ProcessGroupNCCL, on the processes of `mpiexec` or `torchrun`.
  spawn,      ///< The simulated mesh, on processes that inherit no state from the caller.
  gloo,       ///< LibTorch's ProcessGroupGloo, on the processes of `torchrun`.
};

/// The rule for when an operation can complete, which determines what is a deadlock.
enum class Ordering {
  strict,  ///< NCCL's: a rank's operations on a group execute in order.
  loose,   ///< Gloo's and MPI's: sends and receives progress independently, and match by tag.
};

/// A rank's input or result. Dtypes, shapes, strides and undefined tensors are preserved.
struct Payload {
  /// Arbitrary bytes.
  std::string text;
  std::vector<at::Tensor> tensors;
};

struct RunOptions {
  /// Selects the schedule, and seeds each rank's random generator.
  uint64_t seed = 0;
  Ordering ordering = Ordering::strict;
  /// The mesh is a subgroup of a larger job, whose first `first_rank` ranks stay idle.
  int first_rank = 0;
  /// How long one rank may compute without communicating or returning.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
  /// The type of `Rank::device`. Ranks are assigned round-robin to the devices of that type.
  c10::DeviceType device = c10::kCPU;
  /// Whether fp32 matrix multiplications on a GPU may round their operands to TF32.
  bool allow_tf32 = false;
};

/// How a run ended. Only the first failure is reported, not its effects on other ranks.
enum class RunStatus { completed, threw, died, deadlock, misuse, timeout, skipped };

/// The state of one rank at a deadlock.
struct BlockedOperation {
  /// The operation that the rank is blocked in. Empty if the rank has returned.
  std::string operation;
  /// The ranks that must act for that operation to complete.
  std::vector<int> awaited_ranks;

  bool operator==(const BlockedOperation&) const = default;
};

struct RunResult {
  RunStatus outcome = RunStatus::completed;
  /// The mesh rank that caused the failure, or -1.
  int rank = -1;
  /// The failure or the reason for a skip: one sentence, then any details on further lines.
  std::string message;
  /// Each rank's return value, if the run completed.
  std::vector<Payload> results;
  Trace trace;
  /// Warnings, such as for a communication pattern that Gloo or NCCL would reject.
  std::vector<std::string> notes;
  /// For a deadlock, indexed by rank.
  std::vector<BlockedOperation> blocked_operations;
  /// Equal for `misuse` or `died` failures of one kind, regardless of ranks and sizes. Checks group
  /// failures by it.
  std::string failure_kind;
};

}  // namespace shardcheck
