#pragma once

#include "transport/serialization.h"

#include <semaphore.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>

// Shared-memory streams between a process and its children. They make a system call only to block
// or to wake the peer.
namespace shardcheck::comm {

/// Process-shared counting semaphore. A `post()` before `wait()` is not lost, and wake-ups may be
/// spurious: call `wait()` in a loop that tests the condition.
class SharedSemaphore {
 public:
  SharedSemaphore() { sem_init(&semaphore_, /*pshared=*/1, 0); }
  void post() { sem_post(&semaphore_); }
  void wait();
  void wait_for(std::chrono::nanoseconds timeout);

 private:
  bool spin_wait();

  sem_t semaphore_;
};

/// A ring buffer with one writer and one reader.
struct SharedRingBuffer {
  std::atomic<size_t> write_position = 0;
  std::atomic<size_t> read_position = 0;
  std::atomic<bool> is_writer_waiting = false;
  /// Left uninitialized, so that its pages are not touched before they are needed.
  std::array<std::byte, size_t{256} << 10> data;

  bool is_readable() const { return write_position != read_position; }
};

/// The reading or writing end of a `SharedRingBuffer`. Messages may be larger than the buffer.
class RingBufferStream final : public Archive {
 public:
  /// `wait_for_peer` is called while the buffer is empty or full. It may throw to abort.
  RingBufferStream(bool is_reading, SharedRingBuffer& buffer, SharedSemaphore& peer_semaphore,
                   std::function<void()> wait_for_peer)
      : Archive(is_reading),
        buffer_(buffer),
        peer_semaphore_(peer_semaphore),
        wait_for_peer_(std::move(wait_for_peer)) {}

  /// Wakes the reader only when the buffer is full, so a writer must post after each message.
  void transfer_bytes(void* data, size_t size) override;

 private:
  size_t read_some(std::byte* data, size_t size);
  size_t write_some(const std::byte* data, size_t size);

  SharedRingBuffer& buffer_;
  SharedSemaphore& peer_semaphore_;
  std::function<void()> wait_for_peer_;
};

}  // namespace shardcheck::comm
