#pragma once

#include <shardcheck/distributed/ranks.h>

#include <sys/types.h>

#include <atomic>
#include <csignal>
#include <functional>
#include <string>
#include <thread>

namespace shardcheck::comm {

/// A forked process that cannot outlive this object or this process.
class ChildProcess {
 public:
  /// Forks a child that runs `entry_point`. When the child exits, calls `on_child_exit` on another
  /// thread of this process. Throws std::system_error if fork() fails.
  ChildProcess(const std::function<void()>& entry_point, const ForkHooks& hooks,
               std::function<void()> on_child_exit);
  ~ChildProcess();
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;

  void kill() const;
  bool has_exited() const { return has_exited_; }
  /// Formats the status of a child that has exited, such as "exited with status 3".
  std::string format_exit_status() const;
  /// Returns the signal that killed a child that has terminated, or 0 if it exited normally.
  int get_exit_signal() const;

 private:
  pid_t pid_ = -1;
  siginfo_t exit_info_ = {};
  std::atomic<bool> has_exited_ = false;
  std::thread monitor_thread_;
};

/// Makes this process terminate with its parent, and resets its inherited signal and exit handlers.
void configure_child_process();

/// Flushes the C and C++ standard output and error streams.
void flush_output();

}  // namespace shardcheck::comm
