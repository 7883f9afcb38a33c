#pragma once

#include "engine/engine.h"

#include <shardcheck/distributed/mesh.h>
#include <shardcheck/distributed/run.h>

#include <string>
#include <variant>
#include <vector>

// The messages between a rank and the scheduler, independent of the transport.
namespace shardcheck::comm {

/// The input of one rank for one run.
struct RankTask {
  Mesh mesh;
  int rank = 0;
  RunOptions options;
  Payload payload;
};

/// Precedes a rank's first operation on a group. A rank's group ids follow the order of these
/// requests.
struct JoinGroupRequest {
  GroupKey key;
  int member = 0;
};

/// Enqueues a work item. A rank's work ids follow the order of these requests.
struct EnqueueRequest {
  int group = 0;
  bool batched = false;
  std::vector<Op> ops;
};

/// When the scheduler replies to a WaitRequest whose work item is still pending.
enum class WaitMode : uint8_t {
  completion,  ///< When the work item completes.
  quiescence,  ///< When no other rank can make progress; used for polling.
  validation,  ///< Immediately, which confirms that the rank's operations have no mismatch so far.
};

/// The only request with a reply.
struct WaitRequest {
  int work_id = 0;
  WaitMode mode = WaitMode::completion;
};

/// Reports a misuse that the rank detected locally. It fails the run unconditionally.
struct MisuseReport {
  std::string message;
  /// Becomes `RunResult::failure_kind`.
  std::string failure_kind;
};

/// A rank's last request in a run, sent on success and on failure.
struct FinishRequest {
  RunStatus status = RunStatus::completed;
  std::string message;
  Payload result;
  std::vector<std::string> warnings;
  /// Becomes `RunResult::failure_kind`.
  std::string failure_kind;
};

using RankRequest =
    std::variant<JoinGroupRequest, EnqueueRequest, WaitRequest, MisuseReport, FinishRequest>;

struct EngineReply {
  /// The run has failed, and the rank should unwind.
  bool cancelled = false;
  std::vector<WorkResult> results;
};

/// A rank's connection to the scheduler.
class RankConnection {
 public:
  virtual ~RankConnection() = default;
  virtual void send(RankRequest request) = 0;
  /// Blocks until the reply to a WaitRequest arrives.
  virtual EngineReply receive() = 0;
  /// Abandons a rank that does not unwind after cancellation. Does not return.
  virtual void abandon() = 0;
};

}  // namespace shardcheck::comm
