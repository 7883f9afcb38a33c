shardcheck_add_tests(layers shardcheck::faults shardcheck::strategies)

include(../MpiTests.cmake)
shardcheck_add_mpi_test(NAME layers.mpi RANKS 4
                        COMMAND layers_test --gtest_filter=LayersOnAnyBackend.* --gtest_brief=1)
