// Each communication error produces the expected status and message, on every backend.
#include "helpers.h"

namespace shardcheck::test {
namespace {

ON_ANY_BACKEND(Deadlocks);
ON_ANY_BACKEND(Misuse);
ON_ANY_BACKEND(Hazards);

void run_send_first_ring(const Rank& rank) {
  const int peer = 1 - rank.global_rank;
  const at::Tensor in = make_sentinel_tensor(3);
  const Work send_work = send(rank.group, make_rank_values(rank.global_rank, 3), peer);
  recv(rank.group, in, peer)->wait();
  send_work->wait();
  require_equal(in, make_rank_values(peer, 3));
}

TEST_P(Deadlocks, UnbatchedSendFirstRingDeadlocksOnlyInStrictOrdering) {
  expect_failure(try_run(2, run_send_first_ring), RunStatus::deadlock,
                 {"circular wait among ranks 0 -> 1 -> 0",
                  "rank 0 waits for recv(3 x Float from rank 1), queued behind send(3 x Float to "
                  "rank 1), which needs rank 1",
                  "last operations: send(3 x Float to rank 0); recv(3 x Float from rank 0)",
                  "Gloo and MPI would hide this"});
  options.ordering = Ordering::loose;
  run(2, run_send_first_ring);
}

TEST_P(Deadlocks, BlockingSendsDeadlockInBothOrderings) {
  for (const Ordering ordering : {Ordering::strict, Ordering::loose}) {
    options.ordering = ordering;
    const RunResult result = try_run(2, [](const Rank& rank) {
      send(rank.group, make_rank_values(0, 1), 1 - rank.global_rank)->wait();
      recv(rank.group, make_sentinel_tensor(1), 1 - rank.global_rank)->wait();
    });
    expect_failure(result, RunStatus::deadlock, {"MPI would hide this while messages are small"});
  }
}

TEST_P(Deadlocks, EarlyReturnIsAttributedToReturningRank) {
  const RunResult result = try_run(2, [](const Rank& rank) {
    if (rank.global_rank == 0) {
      rank.group->barrier()->wait();
    }
  });
  expect_failure(result, RunStatus::deadlock, {"rank 0 waits for rank 1, which has returned"});
  EXPECT_EQ(result.rank, 1);
  EXPECT_THAT(result.message, testing::Not(HasSubstr("hide")));
}

TEST_P(Deadlocks, InconsistentGroupOrderDeadlocks) {
  const RunResult result = try_run(2, [](const Rank& rank) {
    const std::vector<ProcessGroupPtr> groups = {new_group(rank, {0, 1}), new_group(rank, {0, 1})};
    groups[rank.global_rank]->barrier()->wait();
    groups[1 - rank.global_rank]->barrier()->wait();
  });
  expect_failure(result, RunStatus::deadlock, {"rank 1 waits for barrier() on subgroup 2 [0, 1]"});
}

TEST_P(Deadlocks, InfinitePollingIsReportedAsDeadlock) {
  const RunResult result = try_run(1, [](const Rank& rank) {
    const Work work = recv(rank.group, make_sentinel_tensor(1), 0);
    while (!work->isCompleted()) {
    }
  });
  expect_failure(result, RunStatus::deadlock, {"circular wait among ranks 0 -> 0"});
}

TEST_P(Deadlocks, EvenRanksSendingFirstCompletes) {
  const RunResult result = run(2, [](const Rank& rank) {
    const int peer = 1 - rank.global_rank;
    const at::Tensor in = make_sentinel_tensor(2);
    const at::Tensor out = make_rank_values(rank.global_rank, 2);
    const Work first = peer == 1 ? send(rank.group, out, peer) : recv(rank.group, in, peer);
    const Work second = peer == 1 ? recv(rank.group, in, peer) : send(rank.group, out, peer);
    second->wait();
    require_equal(in, make_rank_values(peer, 2));  // Waiting for `second` also completes `first`.
    first->wait();
    first->wait();
  });
  EXPECT_THAT(result.notes, testing::IsEmpty());
}

TEST_P(Misuse, MismatchReportsBothRanksAndOperations) {
  using CollectiveCall = std::function<Work(const ProcessGroupPtr&, int)>;
  const std::vector<std::pair<CollectiveCall, std::vector<std::string>>> mismatches = {
      {[](auto& group, int rank) {
         return rank == 0 ? group->barrier() : all_reduce(group, make_sentinel_tensor(2));
       },
       {"Ranks 0 and 1 call different collectives", "rank 0: barrier()",
        "rank 1: all_reduce(2 x Float, sum)"}},
      {[](auto& group, int rank) {
         return all_reduce(group, make_sentinel_tensor(2).to(rank == 0 ? at::kFloat : at::kInt));
       },
       {"dtype", "rank 0: all_reduce(2 x Float", "rank 1: all_reduce(2 x Int"}},
      {[](auto& group, int rank) {
         return all_reduce(group, make_sentinel_tensor(2),
                           rank == 0 ? c10d::ReduceOp::MIN : c10d::ReduceOp::MAX);
       },
       {"disagree on the reduction", "Float, min)", "Float, max)"}},
      {[](auto& group, int rank) { return broadcast(group, make_sentinel_tensor(2), rank); },
       {"disagree on the root", "root 0)", "root 1)"}},
      {[](auto& group, int rank) {
         return all_reduce(group, make_sentinel_tensor(2 + 100'000 * rank));
       },
       {"rank 1 sends 100002 elements where rank 0 expects 2"}},
      {[](auto& group, int rank) {
         return all_to_all(group, make_sentinel_tensor(2), make_sentinel_tensor(2 + rank), {1, 1},
                           {1 + rank, 1});
       },
       {"rank 1 sends 2 elements where rank 0 expects 1", "all_to_all(sends [2, 1], receives 1"}},
      {[](auto& group, int rank) {
         return rank == 0 ? send(group, make_sentinel_tensor(3), 1)
                          : recv(group, make_sentinel_tensor(4), 0);
       },
       {"rank 0: send(3 x Float to rank 1)", "rank 1: recv(4 x Float from rank 0)"}},
      {[](auto& group, int rank) {
         return rank == 0 ? send(group, make_sentinel_tensor(3), 1)
                          : recv(group, make_sentinel_tensor(3).to(at::kInt), 0);
       },
       {"dtype of a message"}},
  };
  // Pass the index into `mismatches` as first_rank, so that one rank pool runs all of them.
  const auto ranks = start_ranks(backend, [&](const Rank& rank, const Payload&) {
    const int group_rank = rank.group->getRank();
    mismatches[rank.global_rank - group_rank].first(rank.group, group_rank)->wait();
    return Payload();
  });
  for (int i = 0; i < std::ssize(mismatches); ++i) {
    expect_failure(run_once(*ranks, 2, {.first_rank = i}), RunStatus::misuse, mismatches[i].second);
  }
}

TEST_P(Misuse, UnmatchedSendIsReported) {
  const RunResult result = try_run(2, [](const Rank& rank) {
    if (rank.global_rank == 1) {
      send(rank.group, make_sentinel_tensor(3), 0);
    }
  });
  expect_failure(result, RunStatus::misuse,
                 {"never received: rank 1 calls send(3 x Float to rank 0), but rank 0 returned"});
}

TEST_P(Misuse, TagsOutOfPostingOrderFailOnlyInStrictOrdering) {
  const auto exchange_with_crossed_tags = [](const Rank& rank) {
    const Tensors x = {make_rank_values(1, 1), make_rank_values(2, 1)};
    const bool is_sender = rank.global_rank == 0;
    const Work first = is_sender ? send(rank.group, x[0], 1, 1) : recv(rank.group, x[1], 0, 2);
    const Work second = is_sender ? send(rank.group, x[1], 1, 2) : recv(rank.group, x[0], 0, 1);
    first->wait();
    second->wait();
    require_equal(x[1], make_rank_values(2, 1));
  };
  expect_failure(try_run(2, exchange_with_crossed_tags), RunStatus::misuse,
                 {"posting order", "tag 1)", "tag 2)"});
  options.ordering = Ordering::loose;
  EXPECT_THAT(run(2, exchange_with_crossed_tags).notes, Contains(HasSubstr("NCCL ignores tags")));
}

TEST_P(Misuse, InvalidArgumentsThrowWithOperationName) {
  run(2, [](const Rank& rank) {
    const ProcessGroupPtr& group = rank.group;
    const auto expect_error = [](const auto& function, const char* substring) {
      expect_exception<std::exception>(function, substring);
    };
    const at::Tensor one_element = make_sentinel_tensor(1);
    const at::Tensor two_elements = make_sentinel_tensor(2);
    const at::Tensor transposed = make_sentinel_tensor(4).view({2, 2}).t();
    expect_error([&] { all_to_all(group, make_sentinel_tensor(4), transposed); },
                 "all_to_all: tensors must be contiguous");
    expect_error([&] { send(group, transposed[0], 0); }, "non-overlapping and dense");
    expect_error([&] { all_to_all(group, make_sentinel_tensor(3), make_sentinel_tensor(3)); },
                 "must be divisible by the group size 2");
    expect_error([&] { all_to_all(group, two_elements, two_elements.clone(), {1, 1}, {3, -1}); },
                 "input split sizes must be non-negative and sum to 2, got [3, -1]");
    expect_error([&] { all_gather(group, make_sentinel_tensor(3), two_elements); },
                 "must have 2 x 2 elements, got 3");
    expect_error([&] { send(group, one_element, 2); }, "peer must be in [0, 1], got 2");
    expect_error([&] { broadcast(group, one_element, -1); }, "root must be in [0, 1], got -1");
    expect_error([&] { all_reduce(group, one_element, c10d::ReduceOp::BOR); },
                 "bor is not defined for Float");
    const at::Tensor second_half = make_sentinel_tensor(4).slice(0, 2);
    second_half.storage().set_nbytes(second_half.nbytes());
    expect_error([&] { all_reduce(group, second_half); }, "storage has been freed");
    expect_error([&] { new_group(rank, {0, 0}); }, "distinct mesh ranks");
    expect_error([&] { group->monitoredBarrier({}); }, "does not support monitoredBarrier");
  });
}

TEST_P(Misuse, NonPortableOperationsProduceWarnings) {
  const RunResult result = run(2, [](const Rank& rank) {
    const ProcessGroupPtr& group = rank.group;
    const int group_rank = rank.global_rank;
    const Tensors unequal = make_per_rank_tensors(2, make_sentinel_tensor);
    all_gather(group, unequal, make_sentinel_tensor(group_rank))->wait();
    all_reduce(group, at::ones({1}, at::kInt), c10d::ReduceOp::BOR)->wait();
    issue_batch(group, [&] {
      send(group, make_sentinel_tensor(1), group_rank);
      recv(group, make_sentinel_tensor(1), group_rank);
    })->wait();
    const at::Tensor x = make_sentinel_tensor(1);
    (group_rank == 0 ? send(group, x, 1) : issue_batch(group, [&] { recv(group, x, 0); }))->wait();
    all_reduce(group, make_sentinel_tensor(1));
  });
  EXPECT_THAT(result.notes, testing::UnorderedElementsAre(
                                HasSubstr("Gloo would reject an all_gather of unequal sizes"),
                                HasSubstr("NCCL would reject a bitwise reduction"),
                                HasSubstr("Gloo would reject a send to self"),
                                HasSubstr("matched with an unbatched one"),
                                HasSubstr("all_reduce is never waited for")));
}

TEST_P(Misuse, ReceiveFromAnySourceWarnsOrThrows) {
  const RunResult result = try_run(2, [](const Rank& rank) {
    Tensors x = {make_rank_values(rank.global_rank, 1)};
    const Work work =
        rank.global_rank == 0 ? rank.group->recvAnysource(x, 0) : send(rank.group, x[0], 0);
    work->wait();
    require_equal(x[0], make_rank_values(1, 1));
    EXPECT_TRUE(rank.global_rank == 1 || work->sourceRank() == 1);
  });
  if (backend == Backend::mpi) {
    expect_failure(result, RunStatus::threw, {"does not support recvAnysource"});
  } else {
    EXPECT_TRUE(has_completed(result));
    EXPECT_THAT(result.notes, Contains(HasSubstr("NCCL would reject a receive from any")));
  }
}

TEST_P(Hazards, ReceiveBuffersContainPoisonUntilWait) {
  run(2, [](const Rank& rank) {
    const ProcessGroupPtr other_group = new_group(rank, {0, 1});
    const at::Tensor floats = make_sentinel_tensor(2);
    const at::Tensor sizes = at::zeros({2}, at::kLong);
    exchange_in_ring(rank.group, make_rank_values(7, 2), floats);
    const Work work = all_gather(rank.group, sizes, at::full({1}, 5, at::kLong));
    other_group->barrier()->wait();  // Both operations have now completed in the engine.
    EXPECT_TRUE(floats.isnan().all().item<bool>());
    EXPECT_THROW(at::empty({sizes[0].item<int64_t>()}), c10::Error);
    work->wait();
    require_equal(floats, make_rank_values(7, 2));
    EXPECT_EQ(sizes.sum().item<int>(), 10);
  });
}

TEST_P(Hazards, ModifiedSendBufferIsReportedEvenIfCaught) {
  for (const bool should_wait : {true, false}) {
    const RunResult result = try_run(2, [=](const Rank& rank) {
      const at::Tensor out = make_rank_values(0, 2);
      const Work work = exchange_in_ring(rank.group, out, make_sentinel_tensor(2));
      out.add_(rank.global_rank);
      try {
        if (should_wait) {
          work->wait();
        }
      } catch (const std::exception&) {
        return;
      }
    });
    expect_failure(result, RunStatus::misuse,
                   {"Rank 1 changed the send buffer of send(2 x Float to rank 0)"});
  }
}

TEST_P(Hazards, OverlappingInputAndOutputAreReported) {
  const auto run_in_place_ring = [](const Rank& rank) {
    const at::Tensor x = make_sentinel_tensor(2);
    exchange_in_ring(rank.group, x, x)->wait();
  };
  expect_failure(try_run(2, run_in_place_ring), RunStatus::misuse,
                 {"a buffer that the same batch sends"});
  const auto run_in_place_all_to_all = [](const Rank& rank) {
    const at::Tensor x = make_sentinel_tensor(2);
    all_to_all(rank.group, x, x)->wait();
  };
  expect_failure(try_run(2, run_in_place_all_to_all), RunStatus::misuse,
                 {"an output that overlaps the input"});
}

TEST_P(Hazards, QueuedOperationsMayReuseAndFreeBuffers) {
  run(2, [](const Rank& rank) {
    const at::Tensor x = at::ones({1});
    const at::Tensor gathered = make_sentinel_tensor(2);
    all_reduce(rank.group, x);
    all_gather(rank.group, gathered, x);
    exchange_in_ring(rank.group, make_rank_values(3, 1), x)->wait();
    require_equal(gathered, at::full({2}, 2.0F));
    require_equal(x, make_rank_values(3, 1));

    const at::Tensor freed = make_rank_values(4, 2);
    const Work work = exchange_in_ring(rank.group, freed, gathered);
    freed.storage().set_data_ptr_noswap({nullptr, at::kCPU});
    freed.storage().set_nbytes(0);
    work->wait();
    require_equal(gathered, make_rank_values(4, 2));
  });
}

TEST_P(Hazards, PermutedTensorIsSentInMemoryOrder) {
  const RunResult result = run(2, [](const Rank& rank) {
    const at::Tensor in = make_sentinel_tensor(4);
    exchange_in_ring(rank.group, make_rank_values(0, 4).view({2, 2}).t(), in.view({2, 2}))->wait();
    require_equal(in, make_rank_values(0, 4));
  });
  EXPECT_THAT(result.notes, Contains(HasSubstr("non-contiguous")));
}

}  // namespace
}  // namespace shardcheck::test
