shardcheck_add_library(nccl_sim PCH c10d)
# nccl_sim is a second front end of the engine, alongside the c10d backend.
target_include_directories(shardcheck_nccl_sim PRIVATE ../src)
target_link_libraries(shardcheck_nccl_sim
  PUBLIC shardcheck::distributed NCCL::headers PRIVATE ${CMAKE_DL_LIBS})
# Its definitions would conflict with the prototypes in nccl.h.
set_source_files_properties(src/unsupported.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
