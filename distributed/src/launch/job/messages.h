#pragma once

#include "engine/protocol.h"
#include "launch/common/call_result.h"
#include "transport/serialization.h"

#include <chrono>
#include <compare>
#include <cstdint>
#include <variant>

// The messages between the processes of a job.
namespace shardcheck::comm {

/// Identifies an ordered stream of chunks between two members of a group.
struct ChannelKey {
  GroupKey group;
  int source = 0;
  int destination = 0;
  /// Collectives share one channel; sends and receives have one for each tag.
  bool is_collective = false;
  int tag = 0;

  auto operator<=>(const ChannelKey&) const = default;
};

/// What the sender and the receiver of a chunk must agree on, besides its size.
struct OpSignature {
  OpKind kind = OpKind::send;
  c10::ScalarType dtype = c10::ScalarType::Byte;
  Reduction reduction = Reduction::none;
  int root = 0;

  bool operator==(const OpSignature&) const = default;
};

/// The data that one operation sends to one rank.
struct DataChunk {
  ChannelKey channel;
  /// The chunk's sequence number in its channel.
  int64_t index = 0;
  OpSignature signature;
  SharedBuffer bytes;
};

/// Cancels a failed run. A rank that has not unwound after `grace_period` is abandoned.
struct CancelCommand {
  std::chrono::milliseconds grace_period{};
};

/// Replaces the rank's thread and its native groups.
struct RestartCommand {};

struct JobMessage {
  /// Counts the runs of one `run_as_coordinator` call, so that stale messages can be dropped.
  int64_t run_id = 0;
  /// A `CallResult` is the driver's, and ends the message loop.
  std::variant<RankTask, DataChunk, RankRequest, EngineReply, CancelCommand, RestartCommand,
               CallResult>
      body;
};

inline void serialize(Archive& archive, DataChunk& chunk) {
  ChannelKey& channel = chunk.channel;
  serialize_fields(archive, channel.group, channel.source, channel.destination,
                   channel.is_collective, channel.tag, chunk.index, chunk.signature, chunk.bytes);
}

inline void serialize(Archive& archive, JobMessage& message) {
  serialize_fields(archive, message.run_id, message.body);
}

}  // namespace shardcheck::comm
