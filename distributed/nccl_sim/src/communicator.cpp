// NCCL's functions that query, finalize and destroy a communicator.
#include "communicator.h"

#include "errors.h"

namespace shardcheck::nccl_sim {
namespace {

template <typename Value, typename Getter>
ncclResult_t query_communicator(const char* name, ncclComm_t comm, Value* value,
                                const Getter& getter) {
  return translate_exceptions(name, [&] {
    check_argument(comm != nullptr && value != nullptr,
                   "comm and the output pointer must not be null");
    *value = std::invoke(getter, *comm->communicator);
  });
}

}  // namespace

void Communicator::throw_if_failed() const {
  if (const auto failure = get_failure()) {
    throw Error(ncclInvalidUsage, *failure);
  }
}

const std::shared_ptr<Communicator>& check_usable(ncclComm_t comm) {
  check_argument(comm != nullptr, "comm must not be null");
  check_argument(!comm->communicator->finalized, "comm has been finalized");
  comm->communicator->throw_if_failed();
  return comm->communicator;
}

}  // namespace shardcheck::nccl_sim

using namespace shardcheck::nccl_sim;

ncclResult_t ncclGetVersion(int* version) {
  return translate_exceptions(__func__, [&] {
    check_argument(version != nullptr, "version must not be null");
    *version = NCCL_VERSION_CODE;
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return query_communicator(__func__, comm, count, &Communicator::size);
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return query_communicator(__func__, comm, rank, &Communicator::get_rank);
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return query_communicator(__func__, comm, device, &Communicator::device);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  return query_communicator(__func__, comm, asyncError, [](const Communicator& communicator) {
    return communicator.get_failure() ? ncclInvalidUsage : ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  // Every call completes before it returns, so there is nothing to flush.
  return translate_exceptions(__func__, [&] {
    if (comm != nullptr && !comm->is_borrowed) {
      check_usable(comm)->finalized = true;
    }
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm != nullptr && !comm->is_borrowed) {
    delete comm;
  }
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm != nullptr && comm->communicator->clique_member && comm->communicator.use_count() > 1) {
    comm->communicator->clique_member->abort();
  }
  return ncclCommDestroy(comm);
}
