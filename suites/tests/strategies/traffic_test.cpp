// Compares the communication volume formulas of docs/strategies.md with the recorded trace.

#include <shardcheck/runner.h>
#include <shardcheck/strategies.h>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <string>
#include <vector>

namespace shardcheck {
namespace {

using Counts = std::vector<int64_t>;

constexpr int64_t batch_size = 2;
constexpr int64_t head_dim = 16;
constexpr int64_t v_head_dim = 24;
constexpr int64_t kv_dim = head_dim + v_head_dim;
constexpr int64_t element_size = 2;
constexpr int64_t accumulator_size = 4;

struct ByteCounts {
  int64_t forward = 0;
  int64_t backward = 0;
};

int64_t sum_counts(const Counts& counts) {
  return std::reduce(counts.begin(), counts.end());
}

/// Returns the bytes that rank `r` sends. `n`, `m`, `g`: each rank's query, key and KV head counts.
ByteCounts count_ulysses_bytes(const Counts& n, const Counts& m, const Counts& g,
                               int64_t group_size, int r) {
  const auto count_qkv_elements = [&](int64_t q_len, int64_t kv_len) {
    return q_len * group_size * head_dim + kv_len * kv_dim;
  };
  const int64_t remote_groups = sum_counts(g) - g[r];
  const int64_t size_exchange_bytes = 16 * (std::ssize(n) - 1);
  const int64_t forward = remote_groups * count_qkv_elements(n[r], m[r]) +
                          g[r] * group_size * (sum_counts(n) - n[r]) * v_head_dim;
  const int64_t backward = g[r] * count_qkv_elements(sum_counts(n) - n[r], sum_counts(m) - m[r]) +
                           remote_groups * group_size * n[r] * v_head_dim;
  return {size_exchange_bytes + element_size * batch_size * forward,
          element_size * batch_size * backward};
}

ByteCounts count_ring_bytes(const Counts& m, int64_t kv_heads, int r) {
  const int64_t token_elements = batch_size * kv_heads * kv_dim;
  const int64_t forward = element_size * token_elements * (sum_counts(m) - m[(r + 1) % m.size()]);
  return {forward, forward + accumulator_size * token_elements * sum_counts(m)};
}

Counts measure_bytes_sent(const std::string& name, const Case& c) {
  const Trace trace = run_once(builtin_strategy(name), c).mesh.trace;
  Counts bytes(c.mesh.size());
  for (int rank = 0; rank < c.mesh.size(); ++rank) {
    bytes[rank] = trace.bytes_sent(rank);
  }
  return bytes;
}

Case make_uneven_case(const Mesh& mesh, int64_t heads, int64_t kv_heads) {
  return {.seq_lens = {10, 10},
          .kv_lens = {14, 14},
          .mesh = mesh,
          .heads = heads,
          .kv_heads = kv_heads,
          .head_dim = head_dim,
          .v_head_dim = v_head_dim};
}

template <class Formula>
void expect_bytes(const std::string& name, Case c, const Formula& formula) {
  const Counts forward = measure_bytes_sent(name, c);
  c.backward = true;
  const Counts total = measure_bytes_sent(name, c);
  for (int r = 0; r < c.mesh.size(); ++r) {
    EXPECT_EQ(forward.at(r), formula(r).forward) << "rank " << r;
    EXPECT_EQ(total.at(r) - forward.at(r), formula(r).backward) << "rank " << r;
  }
}

TEST(Traffic, UlyssesMatchesFormula) {
  expect_bytes("ulysses", make_uneven_case(3, 5, 5),
               [](int r) { return count_ulysses_bytes({4, 3, 3}, {5, 5, 4}, {2, 2, 1}, 1, r); });
}

TEST(Traffic, UlyssesWithGqaUsesMinimumKvCopies) {
  expect_bytes("ulysses", make_uneven_case(4, 8, 2), [](int r) {
    return count_ulysses_bytes({3, 3, 2, 2}, {4, 4, 3, 3}, {1, 1, 1, 1}, 2, r);
  });
}

TEST(Traffic, UlyssesPaddedMatchesFormula) {
  expect_bytes("ulysses-padded", make_uneven_case(3, 5, 5),
               [](int r) { return count_ulysses_bytes({4, 4, 4}, {5, 5, 5}, {2, 2, 1}, 1, r); });
}

TEST(Traffic, RingMatchesFormula) {
  expect_bytes("ring", make_uneven_case(3, 6, 2),
               [](int r) { return count_ring_bytes({5, 5, 4}, 2, r); });
}

TEST(Traffic, AllGatherMatchesFormula) {
  const int64_t bytes = element_size * batch_size * 2 * kv_dim * 5 * (3 - 1);
  expect_bytes("all-gather", make_uneven_case(3, 6, 2),
               [&](int) { return ByteCounts{bytes, bytes}; });
}

TEST(Traffic, HybridMatchesFormula) {
  const std::vector<Counts> n = {{2, 2}, {2, 2}, {1, 1}};
  const std::vector<Counts> m = {{3, 3}, {2, 2}, {2, 2}};
  const Counts g = {3, 2};
  expect_bytes("hybrid", make_uneven_case({{"ring", 3}, {"ulysses", 2}}, 5, 5), [&](int r) {
    const ByteCounts ulysses = count_ulysses_bytes(n[r / 2], m[r / 2], g, 1, r % 2);
    const ByteCounts ring = count_ring_bytes({6, 4, 4}, g[r % 2], r / 2);
    return ByteCounts{ulysses.forward + ring.forward, ulysses.backward + ring.backward};
  });
}

TEST(Traffic, DecodeMatchesFormula) {
  const int64_t bytes = accumulator_size * batch_size * 6 * 10 * (v_head_dim + 1) * (3 - 1);
  EXPECT_EQ(measure_bytes_sent("decode", make_uneven_case(3, 6, 2)), Counts(3, bytes));
}

/// Counts each rank's shard size exchanges, which are the only all-gathers in Ulysses.
Counts count_size_exchanges(const std::string& name, const Case& c) {
  const AttentionRun run = run_once(builtin_strategy(name), c);
  EXPECT_EQ(run.mesh.outcome, RunStatus::completed) << run.mesh.message;
  Counts counts(c.mesh.size());
  for (int rank = 0; rank < c.mesh.size(); ++rank) {
    counts[rank] = run.mesh.trace.count(rank, "all_gather");
  }
  return counts;
}

TEST(Traffic, SizesAreExchangedOnceFor60LayersAnd8Steps) {
  const Case request = {.seq_lens = {10}, .mesh = 3, .repeats = 60 * 8};
  EXPECT_EQ(count_size_exchanges("ulysses", request), Counts(3, 1));
  EXPECT_EQ(count_size_exchanges("ulysses-padded", request), Counts(3, 1));
}

TEST(Traffic, ShapeChangeOnOneRankExchangesSizesOnBoth) {
  const Case c = {.seq_lens = {9}, .repeats = 2, .then = {{.seq_lens = {10}, .repeats = 2}}};
  EXPECT_EQ(count_size_exchanges("ulysses", c), Counts(2, 3));
}

}  // namespace
}  // namespace shardcheck
