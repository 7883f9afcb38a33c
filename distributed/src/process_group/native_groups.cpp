#include "process_group/native_groups.h"

#include <shardcheck/internal/join.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <format>
#include <utility>

namespace shardcheck::comm {

std::vector<NativeWork> issue_native_calls(c10d::Backend& backend,
                                           std::span<const NativeCall> calls) {
  const bool is_coalesced = calls.size() > 1 && backend.supportsCoalescing();
  if (is_coalesced) {
    backend.startCoalescing();
  }
  std::vector<NativeWork> native_works;
  for (const NativeCall& call : calls) {
    native_works.push_back(call(backend));
  }
  if (is_coalesced) {
    native_works = {backend.endCoalescing()};
  }
  // NCCL returns a null work for an operation that is already ordered on the caller's stream.
  std::erase(native_works, NativeWork());
  return native_works;
}

NativeGroupCache::~NativeGroupCache() {
  for (const auto& [key, backend] : groups_) {
    backend->shutdown();
  }
}

NativeBackend NativeGroupCache::get_backend(const GroupKey& key, int member) {
  std::unique_lock lock(mutex_);
  if (!groups_.contains(key)) {
    lock.unlock();
    // Clone the store connection: blocking on the shared one would stall this process's messages.
    const auto store = c10::make_intrusive<c10d::PrefixStore>(
        std::format("{}/{}", key.name, join(key.members, ",")), job_.store->clone());
    NativeBackend backend = job_.make_backend(store, member, key.members.size());
    lock.lock();
    groups_.emplace(key, std::move(backend));
  }
  return groups_.at(key);
}

void NativeGroupCache::retain_work(NativeWork work) {
  const std::lock_guard lock(mutex_);
  pending_works_.push_back(std::move(work));
}

void NativeGroupCache::wait_pending_work() {
  std::unique_lock lock(mutex_);
  const std::vector<NativeWork> native_works = std::exchange(pending_works_, {});
  lock.unlock();
  for (const NativeWork& work : native_works) {
    work->wait();
  }
}

void NativeGroupCache::abort() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(aborted_, true)) {
    return;
  }
  for (const auto& [key, backend] : groups_) {
    backend->abort();
  }
}

}  // namespace shardcheck::comm
