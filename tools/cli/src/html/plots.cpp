#include "html/plots.h"

#include <shardcheck/internal/join.h>

#include <algorithm>
#include <cmath>
#include <format>
#include <functional>
#include <numbers>
#include <ranges>
#include <span>

namespace shardcheck::html {
namespace {

constexpr size_t max_plotted_ranks = 16;
constexpr double digit_width = 6.8;
constexpr double top_margin = 22;
constexpr double bottom_margin = 36;

struct HeatMapCell {
  /// The CSS class that sets the color.
  std::string_view css_class;
  double opacity = 1;
  /// The tooltip.
  std::string title;
};

struct HeatMapAxis {
  std::string_view name;
  std::span<const PlotBin> bins;
};

/// Returns [begin, end) of each run of consecutive bins on one rank.
std::vector<std::pair<size_t, size_t>> find_shard_ranges(std::span<const PlotBin> bins) {
  std::vector<std::pair<size_t, size_t>> ranges;
  for (size_t i = 0; i < bins.size(); ++i) {
    if (i == 0 || bins[i].rank != bins[i - 1].rank) {
      ranges.emplace_back(i, i);
    }
    ++ranges.back().second;
  }
  return ranges;
}

/// Formats `bin` as "7", "8-15", or a dot for shard padding.
std::string format_bin_label(const PlotBin& bin) {
  if (bin.first == padding_index) {
    return "·";
  }
  return bin.first == bin.last ? std::to_string(bin.first)
                               : std::format("{}-{}", bin.first, bin.last);
}

std::string format_first_index(const PlotBin& bin) {
  return format_bin_label({bin.first, bin.first});
}

double compute_label_width(std::span<const PlotBin> bins) {
  size_t digit_count = 1;
  for (const PlotBin& bin : bins) {
    digit_count = std::max(digit_count, std::to_string(bin.first).size());
  }
  return digit_count * digit_width;
}

struct GridGeometry {
  double left;
  double cell_width;
  double cell_height;

  double get_x(double column) const { return left + column * cell_width; }
  double get_y(double row) const { return top_margin + row * cell_height; }
};

Html render_column_axis(const GridGeometry& grid, const HeatMapAxis& columns, size_t row_count) {
  Html svg;
  const auto step =
      static_cast<size_t>(std::ceil((compute_label_width(columns.bins) + 6) / grid.cell_width));
  for (size_t i = 0; i < columns.bins.size(); i += step) {
    svg += format_html(R"(<text x="{:.1f}" y="{:.1f}">{}</text>)", grid.get_x(i + 0.5),
                       grid.get_y(row_count) + 11, format_first_index(columns.bins[i]));
  }
  for (const auto& [begin, end] : find_shard_ranges(columns.bins)) {
    const double shard_width = (end - begin) * grid.cell_width;
    if (const int rank = columns.bins[begin].rank; rank >= 0 && shard_width >= 20) {
      svg += format_html(R"(<text x="{:.1f}" y="11" class="rank">{}{}</text>)",
                         grid.get_x((begin + end) / 2.0), shard_width >= 48 ? "rank " : "r", rank);
    }
    if (begin > 0) {
      svg += format_html(R"(<path class="edge" d="M{:.1f} 4V{:.1f}"/>)", grid.get_x(begin),
                         grid.get_y(row_count));
    }
  }
  svg +=
      format_html(R"(<text x="{:.1f}" y="{:.1f}">{}</text>)", grid.get_x(columns.bins.size() / 2.0),
                  grid.get_y(row_count) + 28, columns.name);
  return svg;
}

Html render_row_axis(const GridGeometry& grid, const HeatMapAxis& rows, size_t column_count) {
  Html svg;
  const auto step = static_cast<size_t>(std::ceil(13 / grid.cell_height));
  for (size_t i = 0; i < rows.bins.size(); i += step) {
    svg += format_html(R"(<text x="{:.1f}" y="{:.1f}" class="end">{}</text>)", grid.left - 6,
                       grid.get_y(i + 0.5), format_first_index(rows.bins[i]));
  }
  for (const auto& [begin, end] : find_shard_ranges(rows.bins)) {
    if (begin > 0) {
      svg += format_html(R"(<path class="edge" d="M{:.1f} {:.1f}H{:.1f}"/>)", grid.left,
                         grid.get_y(begin), grid.get_x(column_count));
    }
  }
  svg += format_html(R"svg(<text transform="translate(8 {:.1f}) rotate(-90)">{}</text>)svg",
                     grid.get_y(rows.bins.size() / 2.0), rows.name);
  return svg;
}

/// Renders an SVG grid with labeled axes, and a line at each shard boundary.
Html render_heat_map(const HeatMapAxis& rows, const HeatMapAxis& columns, double max_width,
                     const std::function<HeatMapCell(size_t row, size_t column)>& make_cell) {
  const size_t row_count = rows.bins.size();
  const size_t column_count = columns.bins.size();
  GridGeometry grid = {.left = 28 + compute_label_width(rows.bins)};
  grid.cell_width = std::clamp((max_width - grid.left - 16) / column_count, 2.0, 34.0);
  grid.cell_height = std::clamp(380.0 / row_count, 8.0, std::max(grid.cell_width, 14.0));

  Html svg;
  for (size_t row = 0; row < row_count; ++row) {
    for (size_t column = 0; column < column_count; ++column) {
      const HeatMapCell cell = make_cell(row, column);
      svg += format_html(R"(<rect class="cell {}" fill-opacity="{:.2f}" x="{:.1f}" y="{:.1f}" )"
                         R"(width="{:.1f}" height="{:.1f}"><title>{}</title></rect>)",
                         cell.css_class, cell.opacity, grid.get_x(column), grid.get_y(row),
                         grid.cell_width, grid.cell_height, cell.title);
    }
  }
  return format_html(
      R"(<svg role="img" width="{0:.0f}" viewBox="0 0 {0:.0f} {1:.0f}">{2}{3}{4}</svg>)",
      grid.get_x(column_count) + 16, grid.get_y(row_count) + bottom_margin, svg,
      render_column_axis(grid, columns, row_count), render_row_axis(grid, rows, column_count));
}

Html render_legend_item(std::string_view css_class, std::string_view label) {
  return format_html(R"(<span class="legend"><i class="{}"></i>{}</span>)", css_class, label);
}

std::string format_batch_suffix(const std::optional<int64_t>& batch) {
  return batch ? std::format(", batch entry {}", *batch) : "";
}

Html render_omitted_ranks(size_t rank_count) {
  return rank_count > max_plotted_ranks
             ? format_html("<p>and {} more ranks</p>", rank_count - max_plotted_ranks)
             : Html();
}

/// Returns one (bin, token count) for each token of `map`, or for each run of consecutive tokens if
/// `merge_runs` is set.
std::vector<std::pair<PlotBin, int64_t>> group_tokens(const IndexMap& map, bool merge_runs) {
  std::vector<std::pair<PlotBin, int64_t>> runs;
  for (const int64_t token : map) {
    const int64_t last = runs.empty() ? 0 : runs.back().first.last;
    if (!merge_runs || runs.empty() ||
        (last == padding_index ? token != padding_index : token != last + 1)) {
      runs.emplace_back(PlotBin{.first = token}, 0);
    }
    runs.back().first.last = token;
    ++runs.back().second;
  }
  return runs;
}

/// Classifies a weight. Rounding changes it by under 1%; one key in 40 changes it by over 2%.
HeatMapCell classify_weight(double expected, double actual, double max_weight) {
  if (expected == 0) {
    return {actual == 0 ? "masked" : "extra"};
  }
  if (actual == 0) {
    return {"missing"};
  }
  if (!(std::abs(actual / expected - 1) < 0.02)) {
    return {"wrong-weight"};
  }
  return {"attended", 0.35 + 0.65 * expected / max_weight};
}

Html render_mask_panel(const MaskPlot& plot, std::string_view name,
                       const std::vector<std::vector<double>>& weights) {
  const auto make_cell = [&](size_t row, size_t column) {
    const double expected = plot.expected[row][column];
    HeatMapCell cell =
        classify_weight(expected, weights[row][column], std::ranges::max(plot.expected[row]));
    cell.title =
        std::format("query {}, key {}: weight {:.3g}, expected {:.3g}", plot.queries[row].first,
                    plot.keys[column].first, weights[row][column], expected);
    return cell;
  };
  return format_html("<div><h4>{}</h4>{}</div>", name,
                     render_heat_map({"query", plot.queries}, {"key", plot.keys}, 430, make_cell));
}

Html render_wait_graph(const std::vector<BlockedOperation>& operations) {
  const size_t rank_count = std::min(operations.size(), max_plotted_ranks);
  const double radius = std::max(70.0, 10.0 * rank_count);
  const double center = radius + 36;
  const auto get_position = [&](size_t rank) {
    const double angle =
        2 * std::numbers::pi * rank / rank_count - (rank_count == 2 ? std::numbers::pi / 2 : 0);
    return std::pair(center + radius * std::sin(angle), center - radius * std::cos(angle));
  };
  Html svg =
      format_html(R"(<marker id="arrow" viewBox="0 0 10 10" refX="8" refY="5" orient="auto" )"
                  R"(markerWidth="6" markerHeight="6"><path class="tip" d="M0 0L10 5L0 10z"/>)"
                  "</marker>");
  for (size_t rank = 0; rank < rank_count; ++rank) {
    const auto [x, y] = get_position(rank);
    for (const size_t peer : operations[rank].awaited_ranks) {
      if (peer == rank) {
        svg += format_html(R"svg(<path class="arrow" d="M{:.1f} {:.1f}c-22 -26 38 -26 17 -2"/>)svg",
                           x - 8, y - 15);
      } else if (peer < rank_count) {
        // Curved, so that the arrows between two mutually waiting ranks do not overlap.
        const auto [to_x, to_y] = get_position(peer);
        const double length = std::hypot(to_x - x, to_y - y);
        const double unit_x = (to_x - x) / length;
        const double unit_y = (to_y - y) / length;
        svg += format_html(
            R"(<path class="arrow" d="M{:.1f} {:.1f}Q{:.1f} {:.1f} {:.1f} {:.1f}"/>)",
            x + 17 * unit_x + 5 * unit_y, y + 17 * unit_y - 5 * unit_x,
            (x + to_x) / 2 + 0.16 * length * unit_y, (y + to_y) / 2 - 0.16 * length * unit_x,
            to_x - 19 * unit_x + 5 * unit_y, to_y - 19 * unit_y - 5 * unit_x);
      }
    }
    svg += format_html(R"(<circle class="{0}" cx="{1:.1f}" cy="{2:.1f}" r="16"/>)"
                       R"(<text class="rank" x="{1:.1f}" y="{2:.1f}">{3}</text>)",
                       operations[rank].operation.empty() ? "returned" : "waiting", x, y, rank);
  }
  const double vertical_crop = rank_count <= 2 ? radius - 10 : 0;  // Two ranks fit in one row.
  return format_html(
      R"(<svg role="img" width="{0:.0f}" viewBox="0 {1:.0f} {0:.0f} {2:.0f}">{3}</svg>)",
      2 * center, rank_count == 1 ? 0 : vertical_crop, 2 * (center - vertical_crop), svg);
}

}  // namespace

Html render_plot(const ShardPlot& plot) {
  constexpr size_t max_box_count = 24;
  size_t max_shard_length = 0;
  for (const IndexMap& map : plot.ranks) {
    max_shard_length = std::max(max_shard_length, map.size());
  }
  Html rows;
  bool has_padding = false;
  for (size_t rank = 0; rank < std::min(plot.ranks.size(), max_plotted_ranks); ++rank) {
    const auto runs = group_tokens(plot.ranks[rank], max_shard_length > max_box_count);
    Html boxes = runs.empty() ? format_html("empty") : Html();
    for (const auto& [bin, count] : runs | std::views::take(max_box_count)) {
      const bool is_padding = bin.first == padding_index;
      has_padding |= is_padding;
      boxes += format_html(
          R"(<span class="box {}">{}</span>)", is_padding ? "padding" : "",
          is_padding && count > 1 ? std::format("{} × ·", count) : format_bin_label(bin));
    }
    rows += format_html("<tr><th>rank {}</th><td>{}{}</td></tr>", rank, boxes,
                        runs.size() > max_box_count ? "…" : "");
  }
  return format_html(
      R"(<figure><h3>Partition of the {}</h3><table class="shards">{}</table>{}{})"
      "</figure>",
      plot.name, rows, render_omitted_ranks(plot.ranks.size()),
      has_padding ? format_html("<figcaption>A dot is shard padding.</figcaption>") : Html());
}

Html render_plot(const ErrorPlot& plot) {
  const auto make_cell = [&](size_t head, size_t token) -> HeatMapCell {
    const double error_ratio = plot.error_ratios[head][token];
    const std::string location =
        std::format("token {}, head {}: ", format_bin_label(plot.tokens[token]),
                    format_bin_label(plot.heads[head]));
    if (error_ratio < 0) {
      return {"masked", 1, location + "not compared"};
    }
    if (std::isinf(error_ratio)) {
      return {"infinite", 1, location + "not finite"};
    }
    if (error_ratio <= 1) {
      return {"within", 1, location + "within tolerance"};
    }
    return {"extra", std::min(1.0, 0.45 + 0.275 * std::log10(error_ratio)),
            location + std::format("{:.3g} times the tolerance", error_ratio)};
  };
  return format_html(
      "<figure><h3>Errors in <code>{}</code></h3>{}<figcaption>{}{}{}{}<br>On the "
      "&#34;{}&#34; inputs{}. Lines are shard boundaries; a stronger color is a larger error."
      "</figcaption></figure>",
      plot.tensor, render_heat_map({"head", plot.heads}, {"token", plot.tokens}, 900, make_cell),
      render_legend_item("within", "within tolerance"),
      render_legend_item("extra", "over tolerance"), render_legend_item("infinite", "not finite"),
      render_legend_item("masked", "not compared"), plot.input_name,
      format_batch_suffix(plot.batch));
}

Html render_plot(const MaskPlot& plot) {
  const bool has_actual = !plot.actual.empty();
  Html legend = render_legend_item("attended", "attended");
  legend += render_legend_item("masked", "masked");
  if (has_actual) {
    legend += render_legend_item("extra", "should be masked");
    legend += render_legend_item("missing", "should be attended");
    legend += render_legend_item("wrong-weight", "wrong weight");
  }
  return format_html(
      R"(<figure><h3>Attention mask</h3><div class="panels">{}{}</div>)"
      "<figcaption>{}<br>Each key's weight when all scores are equal, in head {}{}. {}"
      "</figcaption></figure>",
      render_mask_panel(plot, "Expected", plot.expected),
      has_actual ? render_mask_panel(plot, "Observed", plot.actual) : Html(), legend, plot.head,
      format_batch_suffix(plot.batch),
      has_actual
          ? "Weights that are all too small mean that other keys, such as shard padding, have "
            "the remaining weight."
          : "Observing the mask takes more runs of the implementation, which were not "
            "available.");
}

Html render_plot(const std::vector<BlockedOperation>& operations) {
  Html rows;
  for (size_t rank = 0; rank < std::min(operations.size(), max_plotted_ranks); ++rank) {
    const BlockedOperation& blocked = operations[rank];
    rows += blocked.operation.empty()
                ? format_html(R"(<tr><td>{}</td><td colspan="2">has returned</td></tr>)", rank)
                : format_html("<tr><td>{}</td><td><code>{}</code></td><td>{}</td></tr>", rank,
                              blocked.operation, join(blocked.awaited_ranks, ", "));
  }
  return format_html(
      R"(<figure><h3>Wait-for graph</h3><div class="panels">{}<table class="waits">)"
      "<tr><th>rank</th><th>blocked in</th><th>waits for</th></tr>{}</table></div>{}</figure>",
      render_wait_graph(operations), rows, render_omitted_ranks(operations.size()));
}

}  // namespace shardcheck::html
