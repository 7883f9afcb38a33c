#pragma once

#include "engine/protocol.h"
#include "launch/job/messages.h"
#include "process_group/native_groups.h"

#include <memory>
#include <optional>
#include <vector>

namespace shardcheck::comm {

/// Moves one rank's tensor data to its peers, and decides when the rank's waits return. Only the
/// thread that runs the `JobWorker` calls it.
class DataPath {
 public:
  virtual ~DataPath() = default;

  /// Discards the state of the previous run.
  virtual void begin_run() = 0;
  /// Handles a request of the local rank before it goes to the coordinator. Moves any data that the
  /// `JobWorker` must send out of `request`, and returns it.
  virtual std::vector<DataChunk> handle_request(RankRequest& /*request*/) { return {}; }
  /// Handles a chunk from a peer.
  virtual void handle_chunk(DataChunk&& /*chunk*/) {}
  /// Handles the coordinator's reply to a wait.
  virtual void handle_reply(EngineReply reply) = 0;
  /// Returns the reply to the local rank's `wait`, or nullopt if the rank must keep waiting.
  virtual std::optional<EngineReply> try_complete_wait(const WaitRequest& wait) = 0;

  /// Returns the native groups that the rank calls, or null if there are none.
  virtual std::shared_ptr<NativeGroupCache> get_native_groups() const { return nullptr; }
  virtual void abort_groups() {}
  virtual void recreate_groups() {}
};

/// Creates the data path of the mpi backend, which sends data as `DataChunk`s. MPI's collectives
/// are not used, because they cannot be cancelled and are undefined when ranks disagree.
std::unique_ptr<DataPath> create_direct_exchange();

/// Creates the data path on which the rank calls the `c10d::Backend`s that `job` makes. `job.store`
/// must not be used by anything else.
std::unique_ptr<DataPath> create_native_data_path(RunningJob job);

}  // namespace shardcheck::comm
