shardcheck_add_library(strategies PCH c10d)
target_link_libraries(shardcheck_strategies PUBLIC shardcheck::fixtures)
