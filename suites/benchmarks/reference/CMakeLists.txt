shardcheck_add_benchmark(reference shardcheck::reference hwy::hwy)
# Highway includes a source file once for each SIMD target.
target_include_directories(reference_benchmark PRIVATE .)
