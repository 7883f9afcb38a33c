#include "launch/common/exit_guard.h"

#include "os/child_process.h"
#include "process_group/rank_runner.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace shardcheck::comm {
namespace {

/// A forked child inherits the handlers, and they must not change its exit status.
std::atomic<pid_t> guarded_process_id = 0;
std::atomic<int> active_run_count = 0;

void fail_exit_during_run() {
  if (getpid() == guarded_process_id && (active_run_count > 0 || get_current_rank() != nullptr)) {
    flush_output();
    std::fputs(
        "shardcheck: exit was called during a run, so the check has no result. The processes "
        "backend reports which rank calls it.\n",
        stderr);
    std::_Exit(EXIT_FAILURE);
  }
}

}  // namespace

ExitGuard::ExitGuard() {
  ++active_run_count;
}

ExitGuard::~ExitGuard() {
  --active_run_count;
}

void ExitGuard::install_handlers() {
  static std::once_flag once;
  guarded_process_id = getpid();
  std::call_once(once, [] {
    std::atexit(fail_exit_during_run);
    std::at_quick_exit(fail_exit_during_run);
  });
}

}  // namespace shardcheck::comm
