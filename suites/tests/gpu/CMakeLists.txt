shardcheck_add_tests(gpu shardcheck::gtest shardcheck::faults shardcheck::strategies
  shardcheck::calibration)

if(SHARDCHECK_CUDA AND MPI_CXX_FOUND)
  include(../MpiTests.cmake)
  shardcheck_add_mpi_test(NAME gpu.nccl RANKS 2 COMMAND gpu_test --gtest_filter=*Nccl*)
  shardcheck_require_results(gpu.nccl.2)
endif()

set(RING_CUDA ${SHARDCHECK_CUDA})
add_subdirectory("${PROJECT_SOURCE_DIR}/examples/cuda_ring" cuda_ring)
