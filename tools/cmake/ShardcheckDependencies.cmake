include(ShardcheckFetch)

find_package(LibTorch 2.10 REQUIRED)
find_package(Threads REQUIRED)
foreach(dependency eigen highway json cli11)
  shardcheck_provide(${dependency})
endforeach()

if(SHARDCHECK_BUILD_TESTS)
  set(mpi_requirement REQUIRED)
  list(APPEND SHARDCHECK_ADAPTERS gtest benchmark)
elseif(SHARDCHECK_BUILD_MESH_TESTS)
  list(APPEND SHARDCHECK_ADAPTERS gtest)
endif()
shardcheck_provide_adapters(${SHARDCHECK_ADAPTERS})

# Adds the `mpi` backend where it is found.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI ${mpi_requirement} COMPONENTS CXX)

if(SHARDCHECK_CUDA)
  cmake_path(GET LibTorch_CPU_LIBRARY PARENT_PATH libtorch_libraries)
  find_package(CUDAToolkit REQUIRED)
  find_library(LibTorch_CUDA_LIBRARY torch_cuda PATHS "${libtorch_libraries}" NO_DEFAULT_PATH REQUIRED)
  find_library(LibTorch_C10_CUDA_LIBRARY c10_cuda PATHS "${libtorch_libraries}" NO_DEFAULT_PATH REQUIRED)
  add_library(LibTorch::cuda INTERFACE IMPORTED GLOBAL)
  target_link_libraries(LibTorch::cuda INTERFACE
    LibTorch::cpu "${LibTorch_CUDA_LIBRARY}" "${LibTorch_C10_CUDA_LIBRARY}" CUDA::cudart)
  # LibTorch's CUDA headers include those of cuBLAS and others, which a wheel installs beside it.
  file(GLOB wheel_include_directories "${LibTorch_INCLUDE_DIR}/../../nvidia/cu[0-9]*/include")
  target_include_directories(LibTorch::cuda INTERFACE ${wheel_include_directories})
endif()

# Adds shardcheck::nccl_sim where they are found.
if(SHARDCHECK_CUDA OR SHARDCHECK_BUILD_TESTS OR SHARDCHECK_BUILD_MESH_TESTS)
  find_package(NCCLHeaders REQUIRED)
else()
  find_package(NCCLHeaders QUIET)
endif()
