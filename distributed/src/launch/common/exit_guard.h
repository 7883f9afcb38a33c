#pragma once

namespace shardcheck::comm {

/// Makes `exit` and `quick_exit` end this process with EXIT_FAILURE during a run. A rank on a
/// thread could otherwise end the program with status 0, before any result is reported.
class ExitGuard {
 public:
  /// Marks a run as in progress for the lifetime of this object.
  ExitGuard();
  ~ExitGuard();
  ExitGuard(const ExitGuard&) = delete;
  ExitGuard& operator=(const ExitGuard&) = delete;

  /// Registers the exit handlers, which also act on any thread that is executing a rank function.
  static void install_handlers();
};

}  // namespace shardcheck::comm
