#pragma once

#include <shardcheck/edge_case.h>

#include "subcommands.h"

namespace shardcheck::cli {

/// Returns whether `edge_case.implementation` names a function of a test. Such a name must not be
/// looked up, because it may equal a built-in one.
bool is_saved_by_test(const EdgeCase& edge_case);

/// Runs the test that saved `edge_case`, the file `arguments.name`, in a child process, and returns
/// its report. Throws std::invalid_argument, with the test's output, if it does not replay the
/// case.
Report replay_saved_test(const CommandLineOptions& arguments, const EdgeCase& edge_case);

}  // namespace shardcheck::cli
