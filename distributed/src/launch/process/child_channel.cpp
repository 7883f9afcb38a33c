#include "launch/process/child_channel.h"

#include <format>

namespace shardcheck::comm {

ChildConnection::ChildConnection(ChildChannel& channel, SharedSemaphore& parent_semaphore)
    : channel_(channel),
      parent_semaphore_(parent_semaphore),
      input_(/*is_reading=*/true, channel.to_child, parent_semaphore,
             [&channel] { channel.child_semaphore.wait(); }),
      output_(/*is_reading=*/false, channel.to_parent, parent_semaphore,
              [&channel] { channel.child_semaphore.wait(); }) {
  channel.is_serving = true;
  notify_parent();
}

ChildHandle::ChildHandle(const ChildEntryPoint& entry_point, const ForkHooks& hooks,
                         const SharedObject<SharedSemaphore>& parent_semaphore)
    : parent_semaphore_(parent_semaphore),
      process_([&] { entry_point(channel_, parent_semaphore); }, hooks,
               [&parent_semaphore] { parent_semaphore->post(); }) {
  channel_.close_descriptor();
}

std::string ChildHandle::format_exit_status() const {
  return process_.format_exit_status() + (channel_->is_serving ? "" : " while starting up");
}

std::string ChildHandle::get_failure_kind() const {
  return std::format("signal-{}{}", process_.get_exit_signal(),
                     channel_->is_serving ? "" : "-at-startup");
}

bool ChildHandle::transfer_message(bool is_reading, std::chrono::milliseconds timeout,
                                   const std::function<void(Archive&)>& transfer) {
  struct ChildExited {};
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  SharedRingBuffer& buffer = is_reading ? channel_->to_parent : channel_->to_child;
  RingBufferStream stream(is_reading, buffer, channel_->child_semaphore, [&] {
    if (!is_alive() && !(is_reading && buffer.is_readable())) {
      throw ChildExited();
    }
    if (std::chrono::steady_clock::now() > deadline) {
      kill();
    }
    parent_semaphore_->wait_for(child_poll_interval);
  });
  try {
    transfer(stream);
    return true;
  } catch (const ChildExited&) {
    return false;
  }
}

}  // namespace shardcheck::comm
