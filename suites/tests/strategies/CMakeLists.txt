shardcheck_add_tests(strategies shardcheck::strategies shardcheck::benchmark)

include(../MpiTests.cmake)
shardcheck_add_mpi_test(NAME strategies.mpi RANKS 8
                        COMMAND strategies_test --gtest_filter=SharedSweep.* --gtest_brief=1)
