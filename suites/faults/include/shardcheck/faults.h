#pragma once

#include <shardcheck/equivalence.h>
#include <shardcheck/implementation.h>
#include <shardcheck/report.h>

#include <optional>
#include <string>
#include <vector>

namespace shardcheck {

/// A built-in strategy or layer with a bug injected into one step.
struct Fault {
  /// Starts with "fault/".
  std::string name;
  /// One-line description for `shardcheck list`.
  std::string summary;
  /// The bug category, such as "LSE merge".
  std::string kind;
  /// The name of the built-in strategy or layer without the bug.
  std::string fixed_by;
  /// The expected verdict of a check.
  Verdict verdict = Verdict::wrong;
  /// The expected `Cause::kind`, or empty if a check confirms none.
  std::string cause;
  /// The faulty code. Its contract does not reveal the bug.
  CheckTargetPtr target;
  /// What `target` wraps: `implementation` for an attention fault, `equivalence` for a layer fault.
  std::optional<Implementation> implementation;
  std::optional<Equivalence> equivalence;
};

/// Returns all attention faults, followed by all layer faults.
std::vector<Fault> list_faults();

}  // namespace shardcheck
