shardcheck_add_library(faults PCH c10d)
target_link_libraries(shardcheck_faults PUBLIC shardcheck::fixtures PRIVATE shardcheck::strategies)
