#include "samples.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <iterator>
#include <vector>

namespace shardcheck::test {
namespace {

class Threads : public testing::Test {
 protected:
  ~Threads() override { at::set_num_threads(default_thread_count_); }

  static AttentionResult run_with_threads(int thread_count, const Sample& x) {
    at::set_num_threads(thread_count);
    AttentionResult result = x.run_kernel();
    at::set_num_threads(1);
    return result;
  }

  static void expect_thread_count_invariance(const Sample& x) {
    const AttentionResult expected = run_with_threads(1, x);
    for (const int count : {2, 3, 7}) {
      EXPECT_TRUE(is_close(run_with_threads(count, x), expected, 0)) << count << " threads";
    }
  }

 private:
  int default_thread_count_ = at::get_num_threads();
};

int64_t count_process_threads() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

TEST_F(Threads, ResultsAreBitwiseIndependentOfThreadCount) {
  check_property(30, [] {
    expect_thread_count_invariance(generate_sample({.max_seq_len = 700, .max_head_dim = 16}));
  });
}

TEST_F(Threads, ResultsAreBitwiseEqualWhenOneHeadIsSplit) {
  for (const Mask& mask : {Mask{}, Mask{.causal = true}, Mask{.window = {200, 30}},
                           Mask{.chunk = 300}, Mask{.causal = true, .documents = {500, 1, 90}}}) {
    const AttentionShape shape{1, 1300, 1300, 2, 1, 16, 16};
    expect_thread_count_invariance(make_sample(shape, {.mask = mask}));
    expect_thread_count_invariance(
        make_sample(shape, {.mask = mask, .bias = at::ones({1300}), .sinks = at::ones({2})}));
  }
}

TEST_F(Threads, ConcurrentCallsGiveIdenticalResults) {
  const Sample x = make_sample({1, 900, 900, 1, 1, 16, 16}, {.mask = {.causal = true}});
  const AttentionResult expected = run_with_threads(1, x);
  at::set_num_threads(3);
  std::vector<std::future<AttentionResult>> calls(8);
  for (auto& call : calls) {
    call = std::async(std::launch::async, [&] { return x.run_kernel(); });
  }
  for (auto& call : calls) {
    EXPECT_TRUE(is_close(call.get(), expected, 0));
  }
}

/// Exits with the number of threads used, or 100 on a mismatch. For a newly forked child.
void exit_with_thread_count(const Sample& x, const AttentionResult& expected) {
  at::set_num_threads(4);
  const int64_t initial_count = count_process_threads();
  const AttentionResult result = x.run_kernel();
  const auto* dk = result.dk.const_data_ptr<double>();
  const bool is_equal =
      std::equal(dk, dk + result.dk.numel(), expected.dk.const_data_ptr<double>());
  std::_Exit(is_equal ? static_cast<int>(count_process_threads() - initial_count + 1) : 100);
}

TEST_F(Threads, ForkedChildUsesAllThreadsForLargeCallsAndOneForSmallCalls) {
  const Sample large = make_sample({1, 1000, 1000, 1, 1, 16, 16});
  Sample small = make_sample({1, 24, 24, 8, 8, 16, 16});
  at::set_num_threads(4);
  const AttentionResult large_result = large.run_kernel();
  const AttentionResult small_result = small.run_kernel();
  EXPECT_EXIT(exit_with_thread_count(large, large_result), testing::ExitedWithCode(4), "");
  EXPECT_EXIT(exit_with_thread_count(small, small_result), testing::ExitedWithCode(1), "");
}

}  // namespace
}  // namespace shardcheck::test
