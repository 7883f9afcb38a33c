#pragma once

// The values of `RunResult::failure_kind` for a skipped run.

#include <stdexcept>

namespace shardcheck {

/// The machine lacks a required GPU, or a rank threw `SkipRun`. A test is skipped, not failed.
inline constexpr const char* unmet_requirement_kind = "unmet-requirement";

/// A job of at least two processes has fewer processes than the mesh has ranks.
inline constexpr const char* small_job_kind = "small-job";

/// Thrown by a rank to end its run as skipped, as for GTEST_SKIP. `what()` is the reason.
struct SkipRun : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace shardcheck
