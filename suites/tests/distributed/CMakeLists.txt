shardcheck_add_tests(distributed shardcheck::gtest shardcheck::nccl_sim nlohmann_json::nlohmann_json)

include(../MpiTests.cmake)
shardcheck_add_mpi_test(NAME distributed.mpi RANKS 2 3 5
                        COMMAND distributed_test --gtest_filter=Any/* --gtest_brief=1)
shardcheck_add_mpi_test(NAME distributed.launched RANKS 3
                        COMMAND distributed_test --gtest_filter=NativeBackend.* --gtest_brief=1)
shardcheck_add_mpi_test(NAME distributed.launcher_size RANKS 1 COMMAND distributed_test
                        --gtest_filter=DISABLED_MpiLauncher.* --gtest_also_run_disabled_tests)
if(MPI_CXX_FOUND)
  shardcheck_add_mpi_test(NAME distributed.mpi_exit RANKS 3 COMMAND distributed_test
                          --gtest_filter=*ExitTerminatesMpiJob --gtest_also_run_disabled_tests)
  set_tests_properties(distributed.mpi_exit.3 PROPERTIES
    PASS_REGULAR_EXPRESSION "MPI rank 1 exited in the middle" FAIL_REGULAR_EXPRESSION "job continued")
endif()
