shardcheck_add_library(variants PCH c10d)
target_link_libraries(shardcheck_variants PUBLIC shardcheck::fixtures)
