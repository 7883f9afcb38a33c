#pragma once

#include "os/child_process.h"
#include "os/shared_memory.h"
#include "transport/shm_ring_buffer.h"

#include <shardcheck/distributed/ranks.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <optional>
#include <string>

namespace shardcheck::comm {

/// How long the parent blocks before it checks its deadlines, and requests that did not wake it.
inline constexpr std::chrono::milliseconds child_poll_interval{10};
/// How long the parent waits for a child to start up.
inline constexpr std::chrono::minutes child_startup_timeout{10};

/// The memory that a child process shares with its parent.
struct ChildChannel {
  SharedSemaphore child_semaphore;
  /// Set once the child has started up.
  std::atomic<bool> is_serving = false;
  std::atomic<bool> is_cancelled = false;
  SharedRingBuffer to_child;
  SharedRingBuffer to_parent;
};

/// The function that a child executes after the fork. It does not return.
using ChildEntryPoint = std::function<void(const SharedObject<ChildChannel>& channel,
                                           const SharedObject<SharedSemaphore>& parent_semaphore)>;

/// The child's end of a `ChildChannel`.
class ChildConnection {
 public:
  /// Signals to the parent that the child has started up.
  ChildConnection(ChildChannel& channel, SharedSemaphore& parent_semaphore);

  /// Writes `message` without waking the parent.
  template <typename Message>
  void send_message(Message message) {
    serialize(output_, message);
  }
  /// Blocks until the next message arrives.
  template <typename Message>
  Message receive_message() {
    return read_value<Message>(input_);
  }
  void notify_parent() { parent_semaphore_.post(); }
  ChildChannel& get_channel() const { return channel_; }

 private:
  ChildChannel& channel_;
  SharedSemaphore& parent_semaphore_;
  RingBufferStream input_;
  RingBufferStream output_;
};

/// A child process, and the parent's end of its `ChildChannel`.
class ChildHandle {
 public:
  /// Forks the child. `parent_semaphore` is posted when it starts up, sends a message or exits.
  ChildHandle(const ChildEntryPoint& entry_point, const ForkHooks& hooks,
              const SharedObject<SharedSemaphore>& parent_semaphore);

  /// Sends `message`, or drops it if the child exits first. The child is killed if the transfer
  /// takes longer than `timeout`.
  template <typename Message>
  void send_message(Message message, std::chrono::milliseconds timeout) {
    if (transfer_message(/*is_reading=*/false, timeout,
                         [&](Archive& stream) { serialize(stream, message); })) {
      channel_->child_semaphore.post();
    }
  }

  /// Blocks until the next message arrives, and returns nullopt if the child exits first. The child
  /// is killed after `timeout`.
  template <typename Message>
  std::optional<Message> receive_message(std::chrono::milliseconds timeout) {
    std::optional<Message> message;
    transfer_message(/*is_reading=*/true, timeout,
                     [&](Archive& stream) { message = read_value<Message>(stream); });
    return message;
  }

  bool is_alive() const { return !process_.has_exited(); }
  bool is_starting() const { return is_alive() && !channel_->is_serving; }
  void kill() const { process_.kill(); }
  /// Describes how the child exited, such as "exited with status 3 while starting up".
  std::string format_exit_status() const;
  /// Returns the `RunResult::failure_kind` of the child's exit, which omits the exit code.
  std::string get_failure_kind() const;

 protected:
  ChildChannel& get_channel() const { return *channel_; }

 private:
  /// Calls `transfer` with a stream to or from the child. Returns false if the child exits first.
  bool transfer_message(bool is_reading, std::chrono::milliseconds timeout,
                        const std::function<void(Archive&)>& transfer);

  const SharedObject<SharedSemaphore>& parent_semaphore_;
  SharedObject<ChildChannel> channel_;
  ChildProcess process_;
};

}  // namespace shardcheck::comm
