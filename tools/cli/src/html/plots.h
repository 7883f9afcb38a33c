#pragma once

// Each function renders one plot of a failure as a <figure> with inline SVG.

#include <shardcheck/internal/plot_data.h>

#include "html/markup.h"

namespace shardcheck::html {

Html render_plot(const ShardPlot& plot);
Html render_plot(const ErrorPlot& plot);
Html render_plot(const MaskPlot& plot);
Html render_plot(const std::vector<BlockedOperation>& operations);

}  // namespace shardcheck::html
