#pragma once

#include <shardcheck/distributed/mesh.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <map>
#include <string>
#include <vector>

namespace shardcheck {

using ProcessGroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

/// The process groups and the device of one rank of a mesh. Valid until its run ends.
struct Rank {
  /// The group of all ranks of the mesh.
  ProcessGroupPtr group;
  /// For each named mesh axis, the group of ranks whose coordinates differ only along it.
  std::map<std::string, ProcessGroupPtr> axes;
  /// The rank in the entire job: `group->getRank()` plus `RunOptions::first_rank`.
  int global_rank = 0;
  /// The compute device. A GPU is the current device, with a stream dedicated to this rank.
  c10::Device device = c10::kCPU;
};

/// Creates a group of `global_ranks`, numbered in that order. Returns null if `rank` is not a
/// member. The n-th calls of all members with the same list create the same group. Only members
/// need to call it, and it blocks only on a native backend.
ProcessGroupPtr new_group(const Rank& rank, const std::vector<int>& global_ranks);

}  // namespace shardcheck
