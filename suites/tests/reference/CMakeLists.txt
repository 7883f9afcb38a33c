shardcheck_add_tests(reference shardcheck::fixtures hwy::hwy)
target_include_directories(reference_test PRIVATE "${PROJECT_SOURCE_DIR}/reference/src")
