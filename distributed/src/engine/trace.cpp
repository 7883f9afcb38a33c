#include <shardcheck/distributed/trace.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <format>
#include <numeric>
#include <ranges>

namespace shardcheck {
namespace {

int64_t sum_field(const std::vector<TraceEvent>& rank_events, int64_t TraceEvent::* field) {
  return std::accumulate(rank_events.begin(), rank_events.end(), int64_t{0},
                         [&](int64_t sum, const TraceEvent& event) { return sum + event.*field; });
}

int64_t find_last_time(const Trace& trace) {
  int64_t last_time = 0;
  for (const TraceEvent& event : trace.ranks | std::views::join) {
    last_time = std::max({last_time, event.issue_time, event.completion_time});
  }
  return last_time;
}

/// Reserves the first track that is free at `start` until `end`. Trace viewers drop slices that
/// overlap without nesting.
size_t allocate_track(std::vector<int64_t>& busy_until, int64_t start, int64_t end) {
  const auto free_track =
      std::ranges::find_if(busy_until, [&](int64_t time) { return time <= start; });
  const size_t track = free_track - busy_until.begin();
  busy_until.resize(std::max(busy_until.size(), track + 1));
  busy_until[track] = end;
  return track;
}

nlohmann::json make_event_args(const TraceEvent& event) {
  return {{"group", event.group},
          {"peers", event.peers},
          {"dtype", event.dtype},
          {"bytes_sent", event.bytes_sent},
          {"bytes_received", event.bytes_received},
          {"batch", event.batch},
          {"completed", event.completion_time >= 0}};
}

}  // namespace

int64_t Trace::count(int rank, std::string_view name) const {
  return std::ranges::count(ranks.at(rank), name, &TraceEvent::name);
}

int64_t Trace::bytes_sent(int rank) const {
  return sum_field(ranks.at(rank), &TraceEvent::bytes_sent);
}

int64_t Trace::bytes_received(int rank) const {
  return sum_field(ranks.at(rank), &TraceEvent::bytes_received);
}

int64_t Trace::max_bytes_sent() const {
  int64_t max_bytes = 0;
  for (const auto& rank_events : ranks) {
    max_bytes = std::max(max_bytes, sum_field(rank_events, &TraceEvent::bytes_sent));
  }
  return max_bytes;
}

std::string chrome_trace(const Trace& trace) {
  const int64_t end_time = find_last_time(trace) + 1;
  auto events = nlohmann::json::array();
  for (size_t rank = 0; rank < trace.ranks.size(); ++rank) {
    events.push_back({{"ph", "M"},
                      {"name", "process_name"},
                      {"pid", rank},
                      {"args", {{"name", std::format("rank {}", rank)}}}});
    std::vector<int64_t> busy_until;
    for (const TraceEvent& event : trace.ranks[rank]) {
      const int64_t end = event.completion_time < 0 ? end_time : event.completion_time;
      events.push_back({{"ph", "X"},
                        {"name", event.name},
                        {"pid", rank},
                        {"tid", allocate_track(busy_until, event.issue_time, end)},
                        {"ts", event.issue_time},
                        {"dur", end - event.issue_time},
                        {"args", make_event_args(event)}});
    }
  }
  return nlohmann::json{{"traceEvents", events}}.dump();
}

}  // namespace shardcheck
