#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <memory>
#include <optional>
#include <string>

namespace shardcheck::comm {

/// Messages between the processes of a job, for one call of `run_as_coordinator`. Every process
/// must open its transports in the same order. Not thread-safe.
class MessageTransport {
 public:
  virtual ~MessageTransport() = default;

  virtual int get_rank() const = 0;
  virtual int get_world_size() const = 0;

  /// Sends without blocking. Messages between two processes arrive in order.
  virtual void send(int destination, std::string bytes) = 0;
  /// Returns whether every message sent so far has left this process.
  virtual bool are_sends_complete() = 0;

  struct ReceivedMessage {
    int source = 0;
    /// The message, possibly followed by padding.
    std::string bytes;
  };
  virtual std::optional<ReceivedMessage> try_receive() = 0;

  /// Discards undelivered messages, and blocks until no other process depends on this one.
  virtual void close() = 0;
};

/// Opens a transport over MPI. Initializes MPI if the program has not, and then finalizes it at
/// exit. Throws std::invalid_argument in a build without MPI.
std::unique_ptr<MessageTransport> open_mpi_transport();

/// Opens a transport that passes messages as values of `store`, which all processes share.
std::unique_ptr<MessageTransport> open_store_transport(c10::intrusive_ptr<c10d::Store> store,
                                                       int rank, int size);

}  // namespace shardcheck::comm
