# Finds nccl.h and the CUDA runtime's headers, which it includes, and defines NCCL::headers. Needs
# no library, compiler or driver. Looks in CMAKE_PREFIX_PATH, beside a PyTorch wheel, and in a toolkit.

file(GLOB _nccl_wheels "${LibTorch_INCLUDE_DIR}/../../nvidia/*")
set(_cuda_suffixes "targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include" targets/sbsa-linux/include include)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${_nccl_wheels} PATHS ENV CUDA_PATH /usr/local/cuda
          PATH_SUFFIXES include)
# By a file that a wheel's copy of the runtime's headers needs, but may lack.
find_path(NCCL_CUDA_INCLUDE_DIR crt/host_config.h
          HINTS ${CUDAToolkit_INCLUDE_DIRS} ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH
          PATHS ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES ${_cuda_suffixes})

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(NCCLHeaders REQUIRED_VARS NCCL_INCLUDE_DIR NCCL_CUDA_INCLUDE_DIR)

if(NCCLHeaders_FOUND AND NOT TARGET NCCL::headers)
  add_library(NCCL::headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(NCCL::headers INTERFACE "${NCCL_INCLUDE_DIR}" "${NCCL_CUDA_INCLUDE_DIR}")
endif()
