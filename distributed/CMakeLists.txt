shardcheck_add_library(distributed PCH c10d UNITY_GROUPS "transport|launch")
target_link_libraries(shardcheck_distributed PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

# Adds a backend module. It is loaded from the library's directory on first use, so programs that do
# not use the backend need neither MPI nor CUDA.
function(_shardcheck_add_module name)
  set(target shardcheck_${name})
  add_library(${target} MODULE)
  shardcheck_add_sources(${target} PCH c10d DIRECTORIES modules/${name})
  target_include_directories(${target} PRIVATE include src)
  add_dependencies(shardcheck_distributed ${target})
  if(SHARDCHECK_INSTALL)
    set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS ${target} LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}" COMPONENT runtime)
  endif()
endfunction()

if(MPI_CXX_FOUND)
  _shardcheck_add_module(mpi)
  target_link_libraries(shardcheck_mpi PRIVATE MPI::MPI_CXX)
endif()

if(SHARDCHECK_CUDA)
  _shardcheck_add_module(nccl)
  target_link_libraries(shardcheck_nccl PRIVATE LibTorch::cuda NCCL::headers)
  target_compile_definitions(shardcheck_nccl PRIVATE USE_C10D_NCCL)
endif()

if(TARGET NCCL::headers)
  add_subdirectory(nccl_sim)
endif()
