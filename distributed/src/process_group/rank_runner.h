#pragma once

#include "engine/protocol.h"
#include "process_group/endpoint.h"

#include <shardcheck/distributed/rank.h>
#include <shardcheck/distributed/ranks.h>

#include <ATen/core/Generator.h>
#include <c10/core/Stream.h>

#include <list>
#include <memory>
#include <optional>

namespace shardcheck::comm {

/// Runs tasks as a rank on the thread that constructs it, with one intra-op thread and a
/// thread-local random generator. Caches its process groups across runs.
class RankRunner {
 public:
  RankRunner(const RankFunction& function, RankConnection& connection,
             std::shared_ptr<NativeGroupCache> native_groups = nullptr);
  ~RankRunner();
  RankRunner(const RankRunner&) = delete;
  RankRunner& operator=(const RankRunner&) = delete;

  /// Calls the rank function on `task`. Always sends a FinishRequest, even if the function throws.
  void run_task(const RankTask& task);

 private:
  /// The cached state of this rank for one mesh and one device type.
  struct MeshContext {
    Mesh mesh;
    Rank rank;
    std::optional<c10::Stream> stream;
  };

  MeshContext& get_mesh_context(const RankTask& task);
  FinishRequest call_rank_function(const RankTask& task);

  const RankFunction& function_;
  std::shared_ptr<Endpoint> endpoint_;
  at::Generator generator_;
  std::list<MeshContext> contexts_;
};

Endpoint& get_endpoint(const Rank& rank);

/// Returns the rank whose function this thread is executing, or null.
const Rank* get_current_rank();

}  // namespace shardcheck::comm
