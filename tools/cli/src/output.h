#pragma once

#include <shardcheck/internal/check_target.h>

#include "subcommands.h"

#include <nlohmann/json.hpp>

#include <cstdint>
#include <string_view>

namespace shardcheck::cli {

using Json = nlohmann::ordered_json;

/// Opens the stream that `print_output` writes to, a duplicate of stdout, for its lifetime. If
/// `is_exclusive` is true, it also redirects descriptor 1, and so the ranks' output, to stderr.
/// Throws std::system_error if stdout is closed.
class ScopedOutput {
 public:
  explicit ScopedOutput(bool is_exclusive);
  ScopedOutput(const ScopedOutput&) = delete;
  ScopedOutput& operator=(const ScopedOutput&) = delete;
  ~ScopedOutput();
};

/// Writes `text` to stdout, which requires a `ScopedOutput`. In a multi-process job, only the
/// coordinator writes. Throws std::system_error if the write fails.
void print_output(std::string_view text);

/// Prints `json` and a newline, with invalid UTF-8 replaced. An `indent` of -1 gives one line.
void print_json(const Json& json, int indent);

/// Calls `run_check` and, with --html, writes the HTML report.
Report run_with_html_report(const CommandLineOptions& arguments,
                            const std::function<Report(const PlotCallback&)>& run_check);

/// Prints `report` as text or JSON, and returns the corresponding exit status.
ExitStatus print_report(const CommandLineOptions& arguments, const Report& report);

/// Returns whether stdout is a terminal and NO_COLOR is unset or empty.
bool should_use_color();

/// A progress bar on stderr, if stderr is a terminal. The destructor erases it.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void show_progress(int64_t done_count, int64_t total_count) const;

 private:
  bool is_visible_;
};

}  // namespace shardcheck::cli
