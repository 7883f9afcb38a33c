// NCCL's functions that create a communicator.
#include <shardcheck/nccl_sim.h>

#include "cuda/device_query.h"
#include "cuda/driver_api.h"
#include "errors.h"
#include "group.h"
#include "process_group/rank_runner.h"
#include "process_group/simulated_backend.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <ranges>
#include <set>

namespace shardcheck {
namespace nccl_sim {
namespace {

/// The leading bytes of an ncclUniqueId.
struct UniqueIdData {
  static constexpr int64_t expected_magic = 0x7368'6172'6463'6865;
  int64_t magic = expected_magic;
  int64_t process_id = getpid();
  int64_t nonce = 0;
};

/// Returns the calling thread's CUDA device, or 0 if it has none.
int get_current_device() {
  const comm::CudaDriverApi driver(comm::CudaDriverApi::if_loaded);
  int device = 0;
  return driver.call_function("cuCtxGetDevice", &device) ? device : 0;
}

ncclComm_t make_communicator(std::shared_ptr<comm::Endpoint> endpoint, comm::GroupHandle group,
                             int device, std::shared_ptr<CliqueMember> clique_member) {
  return new ncclComm{std::make_shared<Communicator>(std::move(endpoint), std::move(group), device,
                                                     std::move(clique_member))};
}

ncclComm_t join_clique(const std::shared_ptr<Clique>& clique, int rank, int device) {
  auto all_ranks = std::views::iota(0, clique->size()) | std::ranges::to<std::vector>();
  const auto clique_member = std::make_shared<CliqueMember>(clique, rank);
  return make_communicator({clique_member, &clique_member->get_endpoint()},
                           std::make_shared<const comm::JoinGroupRequest>(
                               comm::JoinGroupRequest{{"world", std::move(all_ranks)}, rank}),
                           device, clique_member);
}

/// Returns the clique of `id`, which stays registered until all `world_size` ranks have joined.
std::shared_ptr<Clique> get_or_create_clique(const UniqueIdData& id, int world_size, int rank) {
  struct PendingClique {
    std::shared_ptr<Clique> clique;
    std::set<int> ranks;
  };
  static std::mutex mutex;
  static std::map<int64_t, PendingClique> pending_cliques;
  check_usage(id.process_id == getpid(),
              "commId is from another process. Outside a shardcheck mesh, all ranks of a "
              "communicator must be in one process");
  const std::lock_guard lock(mutex);
  PendingClique& pending = pending_cliques[id.nonce];
  if (!pending.clique) {
    pending.clique = std::make_shared<Clique>(world_size);
  }
  std::shared_ptr<Clique> clique = pending.clique;
  check_usage(clique->size() == world_size, "nranks must be {} as on the other ranks, got {}",
              clique->size(), world_size);
  check_usage(pending.ranks.insert(rank).second, "rank must be unique per commId, got {} twice",
              rank);
  if (std::ssize(pending.ranks) == world_size) {
    pending_cliques.erase(id.nonce);
  }
  return clique;
}

/// Builds the collective call that splits `parent`. Ranks with the same `color` get one
/// communicator, ordered by `key`, which is passed to `on_created`.
PendingCall make_split_call(const std::shared_ptr<Communicator>& parent,
                            std::optional<int64_t> color, int64_t key,
                            std::function<void(ncclComm_t)> on_created) {
  const at::Tensor gathered = at::empty({parent->size(), 3}, at::kLong);
  const auto build_exchange = [=](StagingBuffers&) {
    return parent->make_op_builder().all_gather(
        gathered, at::tensor({int64_t{color.has_value()}, color.value_or(0), key}));
  };
  const auto create_communicator = [=, on_created = std::move(on_created)] {
    const auto rows = gathered.accessor<int64_t, 2>();
    std::multimap<int64_t, int> members_by_key;
    for (int member = 0; member < parent->size(); ++member) {
      if (rows[member][0] != 0 && rows[member][1] == color) {
        members_by_key.emplace(rows[member][2], parent->group->key.members[member]);
      }
    }
    const auto members = members_by_key | std::views::values | std::ranges::to<std::vector>();
    on_created(color
                   ? make_communicator(parent->endpoint, parent->endpoint->create_subgroup(members),
                                       parent->device, parent->clique_member)
                   : nullptr);
  };
  return {parent, StagingBuffers(at::kLong, parent->device, nullptr), build_exchange,
          create_communicator};
}

void check_world_size(int world_size) {
  check_argument(world_size >= 1 && world_size <= max_ranks, "nranks must be in [1, {}], got {}",
                 max_ranks, world_size);
}

void check_config(const ncclConfig_t* config) {
  static const ncclConfig_t default_config = NCCL_CONFIG_INITIALIZER;
  check_argument(config == nullptr || config->magic == default_config.magic,
                 "config must be initialized with NCCL_CONFIG_INITIALIZER");
}

ncclResult_t init_rank(const char* name, ncclComm_t* comm, int world_size,
                       const ncclUniqueId* unique_id, int rank, const ncclConfig_t* config) {
  UniqueIdData id;
  const Rank* mesh_rank = world_size > 1 ? comm::get_current_rank() : nullptr;
  const ncclResult_t result = translate_exceptions(name, [&] {
    check_argument(comm != nullptr && unique_id != nullptr, "comm and commId must not be null");
    check_world_size(world_size);
    check_argument(rank >= 0 && rank < world_size, "rank must be in [0, {}], got {}",
                   world_size - 1, rank);
    check_config(config);
    std::memcpy(&id, unique_id->internal, sizeof(UniqueIdData));
    check_argument(id.magic == UniqueIdData::expected_magic,
                   "commId must come from ncclGetUniqueId");
    if (mesh_rank == nullptr) {
      *comm = join_clique(get_or_create_clique(id, world_size, rank), rank, get_current_device());
    }
  });
  if (result != ncclSuccess || mesh_rank == nullptr) {
    return result;
  }
  // The ranks of a mesh may be separate processes, so they rendezvous through the mesh's group.
  const auto on_created = [=](ncclComm_t created) {
    std::unique_ptr<ncclComm> owned(created);
    const Communicator& communicator = *owned->communicator;
    check_usage(communicator.size() == world_size && communicator.get_rank() == rank,
                "the callers with this commId must be ranks 0 to {}", world_size - 1);
    *comm = owned.release();
  };
  return enqueue_call(name, [&] {
    return make_split_call(check_usable(nccl_comm(mesh_rank->group)), id.nonce, rank, on_created);
  });
}

}  // namespace
}  // namespace nccl_sim

ncclComm_t nccl_comm(const ProcessGroupPtr& group) {
  auto* backend = dynamic_cast<comm::SimulatedBackend*>(group->getDefaultBackend().get());
  if (backend == nullptr || backend->get_endpoint()->get_native_groups() != nullptr) {
    throw std::invalid_argument(
        "group must use the threads, processes, spawn or mpi backend. On the nccl backend, link "
        "NCCL instead of nccl_sim and call ncclCommInitRank.");
  }
  if (!backend->nccl_communicator) {
    const Rank* rank = comm::get_current_rank();
    const int device = rank != nullptr && rank->device.is_cuda() ? rank->device.index() : 0;
    ncclComm_t comm =
        nccl_sim::make_communicator(backend->get_endpoint(), backend->get_group(), device, nullptr);
    comm->is_borrowed = true;
    backend->nccl_communicator.reset(comm);
  }
  return static_cast<ncclComm_t>(backend->nccl_communicator.get());
}

}  // namespace shardcheck

using namespace shardcheck::nccl_sim;

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  return translate_exceptions(__func__, [&] {
    check_argument(uniqueId != nullptr, "uniqueId must not be null");
    std::random_device source;
    const UniqueIdData id = {.nonce = std::uniform_int_distribution<int64_t>()(source)};
    *uniqueId = {};
    std::memcpy(uniqueId->internal, &id, sizeof(UniqueIdData));
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return init_rank(__func__, comm, nranks, &commId, rank, nullptr);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  return init_rank(__func__, comm, nranks, &commId, rank, config);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* newcomm, int nranks, int myrank, int nId,
                                      ncclUniqueId* commIds, ncclConfig_t* config) {
  return init_rank(__func__, newcomm, nranks, nId > 0 ? commIds : nullptr, myrank, config);
}

ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist) {
  return translate_exceptions(__func__, [&] {
    check_argument(comm != nullptr, "comm must not be null");
    check_world_size(ndev);
    check_argument(devlist == nullptr || *std::min_element(devlist, devlist + ndev) >= 0,
                   "devlist must contain only non-negative device indices");
    const int device_count = shardcheck::comm::get_compute_capabilities().size();
    const auto clique = std::make_shared<Clique>(ndev);
    for (int rank = 0; rank < ndev; ++rank) {
      const int device = devlist == nullptr ? rank : devlist[rank];
      comm[rank] = join_clique(clique, rank, device_count > 0 ? device % device_count : device);
    }
  });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
  return enqueue_call(__func__, [&] {
    check_argument(newcomm != nullptr, "newcomm must not be null");
    check_config(config);
    return make_split_call(check_usable(comm),
                           color == NCCL_SPLIT_NOCOLOR ? std::nullopt : std::optional(color), key,
                           [newcomm](ncclComm_t created) { *newcomm = created; });
  });
}

}  // extern "C"
