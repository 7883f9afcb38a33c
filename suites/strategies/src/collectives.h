#pragma once

#include <shardcheck/strategies/exchange.h>

// Blocking single-tensor collectives. LibTorch 2.14 deprecates the methods called here, but 2.10
// has no replacement.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace shardcheck::strategies {

inline void all_to_all_single(const ProcessGroupPtr& group, at::Tensor output, at::Tensor input,
                              SplitSizes output_counts, SplitSizes input_counts) {
  group->alltoall_base(output, input, output_counts, input_counts)->wait();
}

inline void all_gather_single(const ProcessGroupPtr& group, at::Tensor output, at::Tensor input) {
  group->_allgather_base(output, input)->wait();
}

inline void reduce_scatter_single(const ProcessGroupPtr& group, at::Tensor output,
                                  at::Tensor input) {
  group->_reduce_scatter_base(output, input)->wait();
}

}  // namespace shardcheck::strategies

#pragma GCC diagnostic pop
