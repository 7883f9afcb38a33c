#include "html/report.h"

#include <shardcheck/internal/join.h>
#include <shardcheck/serialization.h>

#include "html/plots.h"
#include "html/style.h"

#include <algorithm>
#include <bit>
#include <format>
#include <map>
#include <ranges>
#include <set>

namespace shardcheck::html {
namespace {

std::string_view get_verdict_class(Verdict verdict) {
  return is_failure(verdict) ? "fail" : verdict == Verdict::pass ? "pass" : "none";
}

Html render_summary(const Report& report) {
  Html counts;
  const auto add_count = [&](int64_t count, std::string_view label) {
    counts += format_html("<div><b>{}</b>{}</div>", count, label);
  };
  const int64_t skipped_count =
      std::ranges::fold_left(report.skipped | std::views::values, int64_t{0}, std::plus());
  add_count(report.cases, report.cases == 1 ? "case" : "cases");
  add_count(report.passed, "passed");
  add_count(report.cases - report.passed - report.refused, "failed");
  if (report.refused > 0) {
    add_count(report.refused, "refused");
  }
  if (skipped_count > 0) {
    add_count(skipped_count, "skipped");
  }
  add_count(report.runs, report.runs == 1 ? "run" : "runs");
  return format_html(R"(<header><h1><span class="badge {}">{}</span>{}</h1>)"
                     R"(<div class="counts">{}</div></header>)",
                     get_verdict_class(report.verdict), to_string(report.verdict), report.name,
                     counts);
}

/// Returns the range of the column for `length`: one column per length below 32, else one per
/// power of two.
std::pair<int64_t, int64_t> get_length_bucket(int64_t length) {
  if (length < 32) {
    return {length, length};
  }
  const auto first = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(length)));
  return {first, 2 * first - 1};
}

Html render_grid_cell(const std::map<Verdict, int64_t>& counts) {
  if (counts.empty()) {
    return format_html("<td></td>");
  }
  std::vector<std::string> labels;
  labels.reserve(counts.size());
  for (const auto& [verdict, count] : counts) {
    labels.push_back(std::format("{} {}", count, to_string(verdict)));
  }
  const Verdict worst_verdict = counts.begin()->first;
  const char* const symbol = is_failure(worst_verdict)        ? "✕"
                             : worst_verdict == Verdict::pass ? "✓"
                                                              : "–";
  return format_html(R"(<td class="{}" title="{}">{}</td>)", get_verdict_class(worst_verdict),
                     join(labels, ", "), symbol);
}

Html render_verdict_grid(const std::vector<CaseVerdict>& cases) {
  if (cases.size() < 2) {
    return {};
  }
  using Column = std::pair<int64_t, int64_t>;
  std::set<Column> columns;
  std::map<int, std::map<Column, std::map<Verdict, int64_t>>> rows;
  for (const CaseVerdict& c : cases) {
    columns.insert(get_length_bucket(c.seq_len));
    ++rows[c.world_size][get_length_bucket(c.seq_len)][c.verdict];
  }
  Html table = format_html("<tr><th>length</th>");
  for (const auto& [first, last] : columns) {
    table += format_html("<th>{}{}</th>", first, first == last ? "" : "+");
  }
  for (auto& [world_size, cells] : rows) {
    table += format_html("</tr><tr><th>{} rank{}</th>", world_size, world_size == 1 ? "" : "s");
    for (const Column& column : columns) {
      table += render_grid_cell(cells[column]);
    }
  }
  return format_html(
      R"(<section><h2>Verdicts by length and world size</h2><div class="scroll"><table class="grid">{})"
      R"(</tr></table></div><p class="caption">A cell shows the worst verdict of its cases, and )"
      "is blank if it has none. The length is that of the longest sequence.</p></section>",
      table);
}

Html render_definition(std::string_view name, const auto& value) {
  return format_html("<dt>{}</dt><dd>{}</dd>", name, value);
}

Html render_code_definition(std::string_view name, std::string_view code) {
  return render_definition(name, format_html("<code>{}</code>", code));
}

Html render_failure(const Failure& failure, const FailurePlots& plots) {
  const size_t line_end = std::min(failure.message.find('\n'), failure.message.size());
  const std::string detail = failure.message.substr(std::min(line_end + 1, failure.message.size()));
  Html body = format_html(R"(<h2><span class="badge fail">{}</span>in {} case{}</h2>)"
                          R"(<p class="cause">{}</p>)",
                          to_string(failure.verdict), failure.count, failure.count == 1 ? "" : "s",
                          failure.message.substr(0, line_end));
  if (!detail.empty()) {
    body += failure.verdict == Verdict::wrong ? format_html("<p>{}</p>", detail)
                                              : format_html("<pre>{}</pre>", detail);
  }
  if (!failure.pattern.empty()) {
    body += format_html("<p>{}</p>", failure.pattern);
  }
  const char* const case_label = failure.smallest ? "smallest case" : "case";
  body += format_html("<dl>{}{}</dl>", render_code_definition(case_label, to_text(failure.case_)),
                      render_code_definition("reproduce", failure.repro));
  if (!plots.blocked_operations.empty()) {
    body += render_plot(plots.blocked_operations);
  }
  for (const ShardPlot& shards : plots.shards) {
    body += render_plot(shards);
  }
  if (plots.shards.empty() && !failure.shards.empty()) {
    Html definitions;
    for (size_t rank = 0; rank < failure.shards.size(); ++rank) {
      definitions += render_definition(std::format("rank {}", rank), failure.shards[rank]);
    }
    body += format_html("<figure><h3>Shards by rank</h3><dl>{}</dl></figure>", definitions);
  }
  for (const ErrorPlot& errors : plots.errors) {
    body += render_plot(errors);
  }
  if (plots.mask) {
    body += render_plot(*plots.mask);
  }
  return format_html("<section>{}</section>", body);
}

Html render_footer(const Report& report) {
  Html definitions;
  for (const auto& [reason, count] : report.skipped) {
    definitions += render_definition("skipped", format_html("{}: {}", count, reason));
  }
  for (const std::string& warning : report.notes) {
    definitions += render_definition("warning", warning);
  }
  if (!report.not_tried.empty()) {
    definitions += render_definition("not tried", join(report.not_tried, ", "));
  }
  return definitions.text.empty() ? definitions
                                  : format_html("<section><dl>{}</dl></section>", definitions);
}

}  // namespace

std::string to_html(const Report& report, const ReportPlots& plots) {
  Html body = render_summary(report);
  body += render_verdict_grid(plots.cases);
  for (size_t i = 0; i < report.failures.size(); ++i) {
    body += render_failure(report.failures[i], plots.failures.at(i));
  }
  body += render_footer(report);
  return format_html(R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{}: {} - shardcheck</title>
<style>{}</style>
<main>{}</main>
</html>
)",
                     report.name, to_string(report.verdict), Html{style_sheet}, body)
      .text;
}

}  // namespace shardcheck::html
