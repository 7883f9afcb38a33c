// Connects the processes of an `mpiexec` or `torchrun` job, using the launcher's environment.
#include "cuda/device_query.h"
#include "launch/common/rank_pool_base.h"
#include "launch/job/nccl_module.h"
#include "os/dynamic_library.h"
#include "transport/message_transport.h"
#include "transport/serialization.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <optional>
#include <string>
#include <system_error>
#include <thread>

namespace shardcheck {
namespace {

std::string get_environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// Returns the value of the first variable in `names` that is set, or 0. Unlike an MPI query, this
/// does not initialize MPI.
int get_environment_int(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) {
      return static_cast<int>(std::strtol(value, nullptr, 10));
    }
  }
  return 0;
}

bool is_launched_by_torchrun() {
  return !get_environment_variable("MASTER_ADDR").empty() &&
         get_environment_int({"WORLD_SIZE"}) > 0;
}

RunningJob connect_torchrun_job() {
  const int rank = get_environment_int({"RANK"});
  const auto store = c10::make_intrusive<c10d::TCPStore>(
      get_environment_variable("MASTER_ADDR"),
      c10d::TCPStoreOptions{.port = static_cast<uint16_t>(get_environment_int({"MASTER_PORT"})),
                            .isServer = rank == 0 && get_environment_variable(
                                                         "TORCHELASTIC_USE_AGENT_STORE") != "True",
                            .waitWorkers = false,
                            .multiTenant = true});
  // The agent's store outlives a restart of the workers.
  return {.store = c10::make_intrusive<c10d::PrefixStore>(
              "attempt " + get_environment_variable("TORCHELASTIC_RESTART_COUNT"), store),
          .rank = rank,
          .size = get_environment_int({"WORLD_SIZE"})};
}

struct StoreAddress {
  std::array<char, HOST_NAME_MAX + 1> host = {"127.0.0.1"};
  uint16_t port = 0;
};

/// Binds a socket to a free port, fills in `address` and returns the descriptor. A single-host job
/// binds to loopback.
int bind_socket(bool is_single_host, StoreAddress& address) {
  sockaddr_in socket_address = {.sin_family = AF_INET,
                                .sin_addr = {htonl(is_single_host ? INADDR_LOOPBACK : INADDR_ANY)}};
  socklen_t length = sizeof(socket_address);
  auto* generic_address = reinterpret_cast<sockaddr*>(&socket_address);
  const int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (descriptor < 0 || bind(descriptor, generic_address, length) != 0 ||
      getsockname(descriptor, generic_address, &length) != 0 ||
      (!is_single_host && gethostname(address.host.data(), HOST_NAME_MAX) != 0)) {
    throw std::system_error(errno, std::generic_category(), "Cannot open a port for the job");
  }
  address.port = ntohs(socket_address.sin_port);
  return descriptor;
}

/// Starts the store's server on process 0, which sends its address to the other processes over MPI.
RunningJob connect_mpiexec_job() {
  const std::unique_ptr<comm::MessageTransport> transport = comm::open_mpi_transport();
  RunningJob job = {.rank = transport->get_rank(), .size = transport->get_world_size()};
  StoreAddress address;
  c10d::TCPStoreOptions options = {.isServer = job.rank == 0, .waitWorkers = false};
  const auto connect_store = [&] {
    options.port = address.port;
    job.store = c10::make_intrusive<c10d::TCPStore>(address.host.data(), options);
  };
  if (job.rank == 0) {
    const int local_world_size =
        get_environment_int({"LOCAL_WORLD_SIZE", "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"});
    options.masterListenFd = bind_socket(local_world_size == job.size, address);
    connect_store();
    for (int peer = 1; peer < job.size; ++peer) {
      transport->send(peer, comm::to_bytes(address));
    }
  } else {
    std::optional<comm::MessageTransport::ReceivedMessage> message;
    while (!(message = transport->try_receive())) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    address = comm::from_bytes<StoreAddress>(message->bytes);
    connect_store();
  }
  transport->close();
  return job;
}

}  // namespace

RunningJob comm::get_nccl_job() {
  auto* const make_backend =
      reinterpret_cast<decltype(&shardcheck_make_nccl_backend)>(load_module_function(
          "nccl", "shardcheck_make_nccl_backend",
          "Rebuild with -DSHARDCHECK_CUDA=ON against a CUDA LibTorch. Or use the processes or mpi "
          "backend, which run on a GPU too."));
  const int gpu_count = std::max<int>(get_compute_capabilities().size(), 1);
  RunningJob job = get_job_context();
  const int local_rank =
      get_environment_int({"LOCAL_RANK", "MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"});
  job.device = c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(local_rank % gpu_count));
  job.make_backend = [make_backend, device = job.device](const RunningJob::Store& store, int rank,
                                                         int size) {
    return c10::intrusive_ptr<c10d::Backend>::reclaim(make_backend(store, rank, size, device));
  };
  return job;
}

int get_mpi_world_size() {
  return get_environment_int({"PMI_SIZE", "OMPI_COMM_WORLD_SIZE"});
}

bool is_coordinator() {
  return (is_launched_by_torchrun()
              ? get_environment_int({"RANK"})
              : get_environment_int({"PMI_RANK", "OMPI_COMM_WORLD_RANK"})) == 0;
}

RunningJob get_job_context() {
  // Never destroyed: the leaked groups of a failed run still use the store.
  static const auto* const job = new RunningJob(
      is_launched_by_torchrun()  ? connect_torchrun_job()
      : get_mpi_world_size() > 0 ? connect_mpiexec_job()
                                 : RunningJob{.store = c10::make_intrusive<c10d::HashStore>()});
  return *job;
}

}  // namespace shardcheck
