#include "output.h"

#include <shardcheck/distributed/ranks.h>
#include <shardcheck/internal/file_io.h>
#include <shardcheck/serialization.h>

#include "html/report.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <print>
#include <system_error>

namespace shardcheck::cli {
namespace {

constexpr const char* clear_line = "\r\033[K";

bool is_terminal(int descriptor) {
  const char* terminal_type = std::getenv("TERM");
  return isatty(descriptor) != 0 &&
         (terminal_type == nullptr || std::string_view(terminal_type) != "dumb");
}

/// The stream of the current `ScopedOutput`. It is process-wide, like the descriptor it duplicates.
std::FILE* output_stream = nullptr;

void flush_standard_output() {
  std::cout.flush();
  std::fflush(stdout);
}

[[noreturn]] void throw_output_error() {
  throw std::system_error(errno, std::generic_category(), "stdout: cannot be written");
}

}  // namespace

ScopedOutput::ScopedOutput(bool is_exclusive) {
  flush_standard_output();
  const int descriptor = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  output_stream = descriptor < 0 ? nullptr : fdopen(descriptor, "w");
  if (output_stream == nullptr) {
    throw_output_error();
  }
  if (is_exclusive) {
    dup2(STDERR_FILENO, STDOUT_FILENO);
  }
}

ScopedOutput::~ScopedOutput() {
  flush_standard_output();
  dup2(fileno(output_stream), STDOUT_FILENO);
  std::fclose(output_stream);
  output_stream = nullptr;
}

void print_output(std::string_view text) {
  flush_standard_output();
  if (is_coordinator() && (std::fwrite(text.data(), 1, text.size(), output_stream) != text.size() ||
                           std::fflush(output_stream) != 0)) {
    throw_output_error();
  }
}

void print_json(const Json& json, int indent) {
  print_output(json.dump(indent, ' ', false, Json::error_handler_t::replace) + "\n");
}

Report run_with_html_report(const CommandLineOptions& arguments,
                            const std::function<Report(const PlotCallback&)>& run_check) {
  if (arguments.html_path.empty()) {
    return run_check({});
  }
  ReportPlots plots;
  Report report = run_check([&](ReportPlots result) { plots = std::move(result); });
  if (is_coordinator()) {
    write_text(arguments.html_path, html::to_html(report, plots));
  }
  return report;
}

ExitStatus print_report(const CommandLineOptions& arguments, const Report& report) {
  print_output(arguments.json ? to_json(report) + "\n" : to_text(report, should_use_color()));
  if (is_failure(report.verdict)) {
    return fault_found;
  }
  return report.ok() ? all_passed : no_result;
}

bool should_use_color() {
  const char* no_color = std::getenv("NO_COLOR");
  return is_terminal(STDOUT_FILENO) && (no_color == nullptr || *no_color == '\0');
}

ProgressBar::ProgressBar() : is_visible_(is_terminal(STDERR_FILENO) && is_coordinator()) {}

ProgressBar::~ProgressBar() {
  if (is_visible_) {
    std::fputs(clear_line, stderr);
  }
}

void ProgressBar::show_progress(int64_t done_count, int64_t total_count) const {
  constexpr int64_t width = 40;
  if (is_visible_) {
    std::print(stderr, "{}[{:<{}}] {} of {} cases", clear_line,
               std::string(width * done_count / total_count, '#'), width, done_count, total_count);
  }
}

}  // namespace shardcheck::cli
