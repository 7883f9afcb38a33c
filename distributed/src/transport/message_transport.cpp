#include "transport/message_transport.h"

#include "os/dynamic_library.h"
#include "transport/serialization.h"

#include <shardcheck/distributed/ranks.h>

#include <format>
#include <map>
#include <stdexcept>
#include <utility>

namespace shardcheck::comm {
namespace {

using Store = c10::intrusive_ptr<c10d::Store>;

/// TCPStore rejects a value larger than 8 MiB.
constexpr size_t max_fragment_size = size_t{4} << 20;

/// Each process has an inbox of sequentially numbered keys. A sender increments the inbox's
/// counter and sets the key with that sequence number.
class StoreTransport final : public MessageTransport {
 public:
  StoreTransport(Store store, int rank, int size)
      : store_(std::move(store)), rank_(rank), size_(size) {}

  int get_rank() const override { return rank_; }
  int get_world_size() const override { return size_; }
  bool are_sends_complete() override { return true; }

  void send(int destination, std::string bytes) override {
    std::string_view remaining = bytes;
    do {
      const std::string_view fragment = remaining.substr(0, max_fragment_size);
      remaining.remove_prefix(fragment.size());
      const int64_t sequence = store_->add(std::format("inbox/{}", destination), 1);
      store_->set(make_key(destination, sequence),
                  to_bytes(Header{rank_, remaining.empty()}).append(fragment));
    } while (!remaining.empty());
  }

  std::optional<ReceivedMessage> try_receive() override {
    while (store_->check({make_key(rank_, received_count_ + 1)})) {
      const std::string key = make_key(rank_, ++received_count_);
      const std::string fragment = store_->get_to_str(key);
      store_->deleteKey(key);
      const auto header = from_bytes<Header>(fragment);
      partial_messages_[header.source].append(fragment, sizeof(Header));
      if (header.is_last != 0) {
        return ReceivedMessage{header.source, std::exchange(partial_messages_[header.source], {})};
      }
    }
    return std::nullopt;
  }

  void close() override {
    // Process 0 may host the store's server, so it closes last.
    if (rank_ != 0) {
      store_->set(std::format("closed/{}", rank_), "1");
    }
    for (int peer = 1; peer < size_ && rank_ == 0; ++peer) {
      const std::string key = std::format("closed/{}", peer);
      store_->wait({key});
      store_->deleteKey(key);
    }
  }

 private:
  struct Header {
    int source = 0;
    int is_last = 0;
  };

  static std::string make_key(int destination, int64_t sequence) {
    return std::format("inbox/{}/{}", destination, sequence);
  }

  Store store_;
  int rank_;
  int size_;
  int64_t received_count_ = 0;
  std::map<int, std::string> partial_messages_;
};

}  // namespace

std::unique_ptr<MessageTransport> open_mpi_transport() {
  static auto* const open_transport = reinterpret_cast<MessageTransport* (*)()>(
      load_module_function("mpi", "shardcheck_open_mpi_transport",
                           "Install MPICH and rebuild, or use the processes backend."));
  std::unique_ptr<MessageTransport> transport(open_transport());
  if (const int launcher_size = get_mpi_world_size();
      launcher_size > 0 && launcher_size != transport->get_world_size()) {
    transport->close();
    throw std::invalid_argument(std::format(
        "MPI_COMM_WORLD must have the launcher's {} processes, got {}. Use the mpiexec of the MPI "
        "that shardcheck was built with, or unset PMI_SIZE and OMPI_COMM_WORLD_SIZE.",
        launcher_size, transport->get_world_size()));
  }
  return transport;
}

std::unique_ptr<MessageTransport> open_store_transport(Store store, int rank, int size) {
  return std::make_unique<StoreTransport>(std::move(store), rank, size);
}

}  // namespace shardcheck::comm
