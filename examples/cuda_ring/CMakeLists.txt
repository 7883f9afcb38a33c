cmake_minimum_required(VERSION 4.4)
project(cuda_ring CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(shardcheck REQUIRED COMPONENTS gtest nccl_sim)
  enable_testing()
endif()
option(RING_CUDA "Also build the kernel for a GPU" OFF)

# Links the NCCL simulator in place of NCCL.
function(add_ring_test name source gpu_count)
  add_executable(${name} ring_test.cpp ${source})
  target_link_libraries(${name} PRIVATE shardcheck::gtest shardcheck::nccl_sim)
  target_compile_definitions(${name} PRIVATE RING_GPUS=${gpu_count})
  add_test(NAME ${name} COMMAND ${name})
  shardcheck_require_results(${name})
endfunction()

configure_file(ring.cu ring_host.cpp COPYONLY)
add_ring_test(ring_host_test "${CMAKE_CURRENT_BINARY_DIR}/ring_host.cpp" 0)
target_include_directories(ring_host_test PRIVATE .)

if(RING_CUDA)
  enable_language(CUDA)
  # nvcc's host compiler is older than GCC 16. Link GCC 16's C++ runtime, not the host compiler's.
  list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX "/gcc|/sysroot|-linux-gnu/lib")
  add_ring_test(ring_cuda_test ring.cu 1)
endif()
