if(SHARDCHECK_BUILD_TESTS)
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
