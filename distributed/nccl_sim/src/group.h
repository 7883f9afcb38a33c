#pragma once

#include "communicator.h"
#include "staging_buffers.h"

#include <functional>
#include <memory>

namespace shardcheck::nccl_sim {

/// A deferred call whose buffers have not been accessed yet.
struct PendingCall {
  std::shared_ptr<Communicator> comm;
  StagingBuffers buffers;
  std::function<comm::BoundOp(StagingBuffers&)> build_op;
  /// Runs when the call is complete.
  std::function<void()> on_complete;
};

/// Implements the API function `name`: appends the result of `make_call` to the thread's open
/// group, or executes it if no group is open. If `make_call` throws, the open group fails too.
ncclResult_t enqueue_call(const char* name, const std::function<PendingCall()>& make_call);

}  // namespace shardcheck::nccl_sim
