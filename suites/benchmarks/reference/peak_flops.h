#pragma once

namespace shardcheck::benchmarks {

/// Measures the peak fp64 FLOP/s of the widest FMA instructions on `thread_count` threads.
double measure_fma_peak(int thread_count);

}  // namespace shardcheck::benchmarks
