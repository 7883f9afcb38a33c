#include "os/child_process.h"

#include <stdio_ext.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <format>
#include <future>
#include <iostream>
#include <map>
#include <system_error>
#include <utility>

namespace shardcheck::comm {
namespace {

void call_hook(const std::function<void()>& hook) {
  if (hook) {
    hook();
  }
}

std::string get_signal_name(int signal) {
  static const std::map<int, const char*> names = {
      {SIGSEGV, "SIGSEGV"}, {SIGABRT, "SIGABRT"}, {SIGFPE, "SIGFPE"},  {SIGBUS, "SIGBUS"},
      {SIGILL, "SIGILL"},   {SIGKILL, "SIGKILL"}, {SIGTERM, "SIGTERM"}};
  return names.contains(signal) ? names.at(signal) : std::format("signal {}", signal);
}

void exit_without_handlers(int status, void* /*argument*/) {
  flush_output();
  _exit(status);
}

/// Forks a child that runs `entry_point`. Returns only in the parent: the child's pid, or -errno.
pid_t fork_and_run(const std::function<void()>& entry_point, const ForkHooks& hooks) noexcept {
  const pid_t parent = getpid();
  flush_output();
  std::fflush(nullptr);
  call_hook(hooks.before);
  const pid_t pid = fork();
  if (pid == 0) {
    __fpurge(stdout);
    configure_child_process();
    if (getppid() != parent) {
      _exit(EXIT_FAILURE);
    }
    call_hook(hooks.in_child);
    entry_point();
    _exit(EXIT_SUCCESS);
  }
  const int error = errno;
  call_hook(hooks.in_parent);
  return pid > 0 ? pid : -error;
}

}  // namespace

void configure_child_process() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGTERM}) {
    std::signal(signal, SIG_DFL);
  }
  // Ctrl-C signals the entire process group, and only the parent handles it.
  std::signal(SIGINT, SIG_IGN);
  // A sweep may crash a rank hundreds of times.
  const rlimit no_core_file = {};
  setrlimit(RLIMIT_CORE, &no_core_file);
  // Exit handlers run in reverse order, so this one keeps exit() from running the parent's.
  on_exit(exit_without_handlers, nullptr);
}

void flush_output() {
  std::cout.flush();
  std::clog.flush();
  std::fflush(stdout);
  std::fflush(stderr);
}

// Fork from a new thread that lives as long as the child. PR_SET_PDEATHSIG tracks the forking
// thread, not the process, and a new thread has no OpenMP pool or autograd state for the child to
// inherit.
ChildProcess::ChildProcess(const std::function<void()>& entry_point, const ForkHooks& hooks,
                           std::function<void()> on_child_exit) {
  std::promise<pid_t> pid_promise;
  std::future<pid_t> pid = pid_promise.get_future();
  monitor_thread_ = std::thread([&, pid_promise = std::move(pid_promise),
                                 on_child_exit = std::move(on_child_exit)]() mutable {
    const pid_t child = fork_and_run(entry_point, hooks);
    pid_promise.set_value(child);
    // WNOWAIT keeps the pid reserved until the destructor, so `kill` never signals another process.
    while (child > 0 && waitid(P_PID, child, &exit_info_, WEXITED | WNOWAIT) != 0 &&
           errno == EINTR) {
    }
    has_exited_ = true;
    on_child_exit();
  });
  pid_ = pid.get();
  if (pid_ < 0) {
    monitor_thread_.join();
    throw std::system_error(-pid_, std::generic_category(), "Cannot fork a rank");
  }
}

ChildProcess::~ChildProcess() {
  kill();
  monitor_thread_.join();
  waitpid(pid_, nullptr, 0);
}

void ChildProcess::kill() const {
  if (!has_exited_) {
    ::kill(pid_, SIGKILL);
  }
}

int ChildProcess::get_exit_signal() const {
  const bool was_killed = exit_info_.si_code == CLD_KILLED || exit_info_.si_code == CLD_DUMPED;
  return was_killed ? exit_info_.si_status : 0;
}

std::string ChildProcess::format_exit_status() const {
  if (exit_info_.si_code == CLD_EXITED) {
    return std::format("exited with status {}", exit_info_.si_status);
  }
  if (const int signal = get_exit_signal(); signal != 0) {
    return std::format("was killed by {} ({})", get_signal_name(signal), strsignal(signal));
  }
  return "exited, and the parent process discarded its exit status";
}

}  // namespace shardcheck::comm
