#include "group.h"

#include "errors.h"
#include "process_group/rank_runner.h"

#include <algorithm>
#include <exception>
#include <future>
#include <utility>
#include <vector>

namespace shardcheck::nccl_sim {
namespace {

struct OpenGroup {
  int depth = 0;
  std::vector<PendingCall> calls;
  ncclResult_t error = ncclSuccess;
};

thread_local OpenGroup open_group;

/// One rank's work items in one NCCL group: one per communicator.
struct RankWork {
  comm::Endpoint* endpoint = nullptr;
  std::vector<std::shared_ptr<comm::PendingWork>> works;

  void wait() const {
    for (const auto& work : works) {
      endpoint->wait_work(*work);
    }
  }
};

/// Returns the element of `list` whose `field` equals `key`, appending one if there is none.
template <typename Item, typename Key>
Item& find_or_insert(std::vector<Item>& list, Key Item::* field, const Key& key) {
  const auto match = std::ranges::find(list, key, field);
  Item& item = match == list.end() ? list.emplace_back() : *match;
  item.*field = key;
  return item;
}

std::vector<RankWork> submit_calls(std::vector<PendingCall>& calls) {
  using Batch = std::pair<Communicator*, std::vector<comm::BoundOp>>;
  std::vector<Batch> batches;
  for (PendingCall& call : calls) {
    find_or_insert(batches, &Batch::first, call.comm.get())
        .second.push_back(call.build_op(call.buffers));
  }
  std::vector<RankWork> rank_works;
  for (auto& [comm, bound_ops] : batches) {
    // NCCL treats a single call as a group of one.
    comm->endpoint->open_batch(comm->group);
    comm->endpoint->submit_ops(comm->group, std::move(bound_ops), /*blocking=*/false);
    find_or_insert(rank_works, &RankWork::endpoint, comm->endpoint.get())
        .works.push_back(comm->endpoint->close_batch(comm->group));
  }
  return rank_works;
}

/// Waits for each rank on a separate thread, so that the engine sees all of them as blocked.
void wait_for_all_ranks(const std::vector<RankWork>& rank_works) {
  std::vector<std::future<void>> futures;
  for (size_t i = 1; i < rank_works.size(); ++i) {
    futures.push_back(std::async(std::launch::async, &RankWork::wait, &rank_works[i]));
  }
  rank_works[0].wait();
  std::ranges::for_each(futures, &std::future<void>::get);
}

void execute_calls(std::vector<PendingCall> calls) {
  if (calls.empty()) {
    return;
  }
  try {
    wait_for_all_ranks(submit_calls(calls));
  } catch (const std::exception&) {
    for (const PendingCall& call : calls) {
      call.comm->throw_if_failed();
    }
    throw;
  }
  for (const PendingCall& call : calls) {
    call.buffers.flush_outputs();
    if (call.on_complete) {
      call.on_complete();
    }
  }
}

}  // namespace

ncclResult_t enqueue_call(const char* name, const std::function<PendingCall()>& make_call) {
  const ncclResult_t result = translate_exceptions(name, [&] {
    open_group.calls.push_back(make_call());
    if (open_group.depth == 0) {
      execute_calls(std::exchange(open_group.calls, {}));
    }
  });
  if (open_group.depth > 0 && open_group.error == ncclSuccess) {
    open_group.error = result;
  }
  return result;
}

}  // namespace shardcheck::nccl_sim

using namespace shardcheck::nccl_sim;

ncclResult_t ncclGroupStart() {
  if (const shardcheck::Rank* rank = shardcheck::comm::get_current_rank();
      rank && open_group.depth == 0) {
    // Reset open_group for the thread's next run, even if this run ends inside the group.
    shardcheck::comm::get_endpoint(*rank).set_run_end_callback([]() -> std::optional<std::string> {
      if (std::exchange(open_group, {}).depth == 0) {
        return std::nullopt;
      }
      return "between ncclGroupStart() and ncclGroupEnd()";
    });
  }
  ++open_group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return translate_exceptions(__func__, [] {
    check_usage(open_group.depth > 0, "there is no matching ncclGroupStart");
    if (--open_group.depth > 0) {
      return;
    }
    OpenGroup group = std::exchange(open_group, {});
    if (group.error != ncclSuccess) {
      throw Error(group.error, "a call in the group failed, so none was executed");
    }
    execute_calls(std::move(group.calls));
  });
}
