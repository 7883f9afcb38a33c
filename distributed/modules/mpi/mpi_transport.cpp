// The only code that calls MPI.
#include "transport/message_transport.h"

#include <mpi.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <format>
#include <list>
#include <print>
#include <stdexcept>
#include <thread>
#include <utility>

namespace shardcheck::comm {
namespace {

/// MPI counts are ints, so messages are sent as 64-bit words, which allows up to 16 GiB.
constexpr size_t word_size = sizeof(uint64_t);

/// Process-wide MPI state. MPI errors are fatal, which is MPI's default.
struct MpiState {
  MPI_Comm comm = MPI_COMM_NULL;
  bool owns_mpi = false;
  std::atomic<bool> is_transport_open = false;
  int transport_count = 0;
} mpi_state;

bool is_complete(MPI_Request& request) {
  int flag = 0;
  MPI_Test(&request, &flag, MPI_STATUS_IGNORE);
  return flag != 0;
}

/// Polls with back-off. MPI_Wait would spin, which starves the peer when ranks outnumber cores.
template <typename Condition>
void wait_until(const Condition& condition) {
  constexpr int max_yield_count = 200;
  for (int attempt = 0; !condition(); ++attempt) {
    if (attempt < max_yield_count) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
}

void finalize_mpi() {
  if (mpi_state.is_transport_open) {
    // MPI_Finalize would wait forever for the other processes. Without it, mpiexec kills them.
    int rank = 0;
    MPI_Comm_rank(mpi_state.comm, &rank);
    std::print(stderr, "shardcheck: MPI rank {} exited in the middle of a check.\n", rank);
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  }
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (mpi_state.owns_mpi && finalized == 0) {
    MPI_Finalize();
  }
}

void initialize_mpi() {
  int initialized = 0;
  MPI_Initialized(&initialized);
  if (initialized == 0) {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
    mpi_state.owns_mpi = true;
  }
  std::atexit(finalize_mpi);
  // A private communicator, so that these messages never match the program's.
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Comm_idup(MPI_COMM_WORLD, &mpi_state.comm, &request);
  wait_until([&] { return is_complete(request); });
  MPI_Comm_set_errhandler(mpi_state.comm, MPI_ERRORS_ARE_FATAL);
}

class MpiTransport final : public MessageTransport {
 public:
  MpiTransport() {
    if (mpi_state.is_transport_open.exchange(true)) {
      throw std::logic_error("Only one MPI pool can be inside run_as_coordinator at a time.");
    }
    if (mpi_state.comm == MPI_COMM_NULL) {
      initialize_mpi();
    }
    // No process is more than one transport ahead of another, so two tags separate them.
    tag_ = mpi_state.transport_count++ % 2;
    MPI_Comm_rank(mpi_state.comm, &rank_);
    MPI_Comm_size(mpi_state.comm, &size_);
  }

  int get_rank() const override { return rank_; }
  int get_world_size() const override { return size_; }

  void send(int destination, std::string bytes) override {
    const size_t word_count = (bytes.size() + word_size - 1) / word_size;
    if (word_count > INT_MAX) {
      throw std::invalid_argument(std::format(
          "A message between MPI ranks must be at most 16 GiB, got {} bytes", bytes.size()));
    }
    bytes.resize(word_count * word_size);
    PendingSend& pending_send = pending_sends_.emplace_back(std::move(bytes));
    MPI_Isend(pending_send.bytes.data(), static_cast<int>(word_count), MPI_UINT64_T, destination,
              tag_, mpi_state.comm, &pending_send.request);
  }

  bool are_sends_complete() override {
    pending_sends_.remove_if(
        [](PendingSend& pending_send) { return is_complete(pending_send.request); });
    return pending_sends_.empty();
  }

  std::optional<ReceivedMessage> try_receive() override {
    are_sends_complete();
    int has_message = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    MPI_Improbe(MPI_ANY_SOURCE, tag_, mpi_state.comm, &has_message, &message, &status);
    if (has_message == 0) {
      return std::nullopt;
    }
    int word_count = 0;
    MPI_Get_count(&status, MPI_UINT64_T, &word_count);
    ReceivedMessage received = {status.MPI_SOURCE, std::string(word_count * word_size, '\0')};
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Imrecv(received.bytes.data(), word_count, MPI_UINT64_T, &message, &request);
    wait_until([&] { return is_complete(request); });
    // An empty message signals that its sender has closed.
    closed_peer_count_ += word_count == 0 ? 1 : 0;
    return word_count == 0 ? std::nullopt : std::optional(std::move(received));
  }

  void close() override {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) {
        send(peer, "");
      }
    }
    wait_until([&] {
      try_receive();
      return closed_peer_count_ == size_ - 1 && are_sends_complete();
    });
    mpi_state.is_transport_open = false;
  }

 private:
  struct PendingSend {
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  int rank_ = 0;
  int size_ = 0;
  int tag_ = 0;
  int closed_peer_count_ = 0;
  std::list<PendingSend> pending_sends_;
};

}  // namespace

extern "C" MessageTransport* shardcheck_open_mpi_transport() {
  return new MpiTransport;
}

}  // namespace shardcheck::comm
