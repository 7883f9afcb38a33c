#include "transport/shm_ring_buffer.h"

#include <algorithm>
#include <cstring>
#include <ctime>
#include <thread>

namespace shardcheck::comm {

/// Polls the semaphore for 300 us, yielding to other processes, and returns whether it was
/// acquired. Waking an idle core takes longer than the time slice of a small rank.
bool SharedSemaphore::spin_wait() {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point spin_disabled_until;
  const Clock::time_point start = Clock::now();
  for (Clock::time_point now = start; now >= spin_disabled_until && now < start + 300us;) {
    if (sem_trywait(&semaphore_) == 0) {
      return true;
    }
    std::this_thread::yield();
    // A long yield means that the core is contended, and then blocking has the lower latency.
    const Clock::duration yield_duration = Clock::now() - now;
    now += yield_duration;
    if (yield_duration > 1500us) {
      spin_disabled_until = now + 100 * std::min<Clock::duration>(yield_duration, 10ms);
    }
  }
  return false;
}

void SharedSemaphore::wait() {
  if (!spin_wait()) {
    sem_wait(&semaphore_);
  }
}

void SharedSemaphore::wait_for(std::chrono::nanoseconds timeout) {
  if (spin_wait()) {
    return;
  }
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch() + timeout;
  const auto seconds = std::chrono::floor<std::chrono::seconds>(since_epoch);
  const timespec deadline = {seconds.count(), (since_epoch - seconds).count()};
  sem_timedwait(&semaphore_, &deadline);
}

void RingBufferStream::transfer_bytes(void* data, size_t size) {
  auto* next = static_cast<std::byte*>(data);
  while (size > 0) {
    const size_t transferred_size = is_reading ? read_some(next, size) : write_some(next, size);
    next += transferred_size;
    size -= transferred_size;
  }
}

size_t RingBufferStream::read_some(std::byte* data, size_t size) {
  while (!buffer_.is_readable()) {
    wait_for_peer_();
  }
  const size_t position = buffer_.read_position;
  const size_t offset = position % buffer_.data.size();
  size = std::min({size, buffer_.write_position - position, buffer_.data.size() - offset});
  std::memcpy(data, &buffer_.data[offset], size);
  buffer_.read_position = position + size;
  if (buffer_.is_writer_waiting && buffer_.is_writer_waiting.exchange(false)) {
    peer_semaphore_.post();
  }
  return size;
}

size_t RingBufferStream::write_some(const std::byte* data, size_t size) {
  const size_t position = buffer_.write_position;
  const auto get_free_size = [&] {
    return buffer_.data.size() - (position - buffer_.read_position);
  };
  while (get_free_size() == 0) {
    buffer_.is_writer_waiting = true;
    peer_semaphore_.post();
    // The reader may have emptied the buffer just before it could see the flag.
    if (get_free_size() == 0) {
      wait_for_peer_();
    }
  }
  const size_t offset = position % buffer_.data.size();
  size = std::min({size, get_free_size(), buffer_.data.size() - offset});
  std::memcpy(&buffer_.data[offset], data, size);
  buffer_.write_position.store(position + size, std::memory_order_release);
  return size;
}

}  // namespace shardcheck::comm
