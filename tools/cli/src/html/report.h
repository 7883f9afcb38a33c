#pragma once

#include <shardcheck/internal/plot_data.h>
#include <shardcheck/report.h>

#include <string>

namespace shardcheck::html {

/// Renders `report` and `plots` as one HTML file with no scripts or external resources.
std::string to_html(const Report& report, const ReportPlots& plots);

}  // namespace shardcheck::html
