#include "common/thread_pool.h"

#include <ATen/Parallel.h>

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace shardcheck::detail {
namespace {

/// In multiply-adds: about 50 microseconds, which is also the latency of waking a thread.
constexpr double min_work_per_thread = 2e6;

/// Polls `is_ready` for about as long as blocking and waking would take.
void spin_wait(c10::function_ref<bool()> is_ready) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
  while (!is_ready() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();
  }
}

struct ParallelTask {
  c10::function_ref<void(int64_t)> function;
  int64_t count = 0;
  std::atomic<int64_t> next_index = 0;
  /// The number of workers inside `run_items`.
  std::atomic<int64_t> active_workers = 0;
  std::atomic<bool> has_failed = false;
  std::exception_ptr error;

  void run_items() {
    for (int64_t index = next_index++; index < count; index = next_index++) {
      try {
        function(index);
      } catch (...) {
        next_index = count;
        if (!has_failed.exchange(true)) {
          error = std::current_exception();
        }
      }
    }
  }
};

class ThreadPool {
 public:
  void run_task(ParallelTask& task, int64_t worker_count) {
    std::unique_lock lock(mutex_);
    for (; worker_count_ < worker_count; ++worker_count_) {
      std::thread([this] { run_worker(); }).detach();
    }
    queue_.insert(queue_.end(), worker_count, &task);
    ++posted_count_;
    lock.unlock();
    for (int64_t n = 0; n < worker_count; ++n) {
      task_posted_.notify_one();
    }

    task.run_items();

    lock.lock();
    std::erase(queue_, &task);
    lock.unlock();
    const auto are_workers_done = [&] { return task.active_workers == 0; };
    spin_wait(are_workers_done);
    lock.lock();
    worker_finished_.wait(lock, are_workers_done);
  }

 private:
  [[noreturn]] void run_worker() {
    std::unique_lock lock(mutex_);
    while (true) {
      if (queue_.empty()) {
        const int64_t last_posted_count = posted_count_;
        lock.unlock();
        spin_wait([&] { return posted_count_ != last_posted_count; });
        lock.lock();
        task_posted_.wait(lock, [&] { return !queue_.empty(); });
      }
      ParallelTask& task = *queue_.back();
      queue_.pop_back();
      ++task.active_workers;
      lock.unlock();
      task.run_items();
      lock.lock();
      --task.active_workers;
      worker_finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable task_posted_;
  std::condition_variable worker_finished_;
  /// A task appears once for each additional worker that it may use.
  std::vector<ParallelTask*> queue_;
  std::atomic<int64_t> posted_count_ = 0;
  int64_t worker_count_ = 0;
};

/// Never destroyed, since its workers outlive main. A forked child has no workers and may inherit a
/// locked mutex, so it constructs a new pool.
ThreadPool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { std::construct_at(pool); });
  return new ThreadPool;
}();

}  // namespace

int64_t choose_thread_count(double multiply_adds) {
  const double max_useful_threads = multiply_adds / min_work_per_thread;
  return max_useful_threads < 2
             ? 1
             : static_cast<int64_t>(std::min<double>(max_useful_threads, at::get_num_threads()));
}

void parallel_for(int64_t count, int64_t thread_count, c10::function_ref<void(int64_t)> function) {
  if (std::min(count, thread_count) <= 1) {
    for (int64_t index = 0; index < count; ++index) {
      function(index);
    }
    return;
  }
  ParallelTask task{.function = function, .count = count};
  pool->run_task(task, std::min(count, thread_count) - 1);
  if (task.error) {
    std::rethrow_exception(task.error);
  }
}

void parallel_copy(int64_t count, int64_t item_bytes,
                   c10::function_ref<void(int64_t, int64_t)> copy_chunk) {
  constexpr double multiply_adds_per_byte = 4;
  const int64_t thread_count =
      choose_thread_count(multiply_adds_per_byte * static_cast<double>(count * item_bytes));
  // Several chunks for each thread, so that a thread that wakes late does not delay the result.
  const int64_t chunk_count = std::min(count, thread_count == 1 ? 1 : 4 * thread_count);
  parallel_for(chunk_count, thread_count, [&](int64_t n) {
    copy_chunk(count * n / chunk_count, count * (n + 1) / chunk_count);
  });
}

}  // namespace shardcheck::detail
