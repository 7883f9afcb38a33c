# Finds the CPU part of LibTorch and defines LibTorch::cpu.
#
# LibTorch's own package file is not used: on a CUDA build it demands a CUDA toolkit, even from
# programs that never touch a GPU. Point CMAKE_PREFIX_PATH at a LibTorch directory, a conda environment
# or `torch.utils.cmake_prefix_path`, or set Torch_DIR, as for find_package(Torch).

set(_libtorch_hints)
foreach(_prefix IN LISTS CMAKE_PREFIX_PATH)
  list(APPEND _libtorch_hints "${_prefix}/../..")
endforeach()
if(Torch_DIR)
  list(PREPEND _libtorch_hints "${Torch_DIR}/../../..")
endif()

find_library(LibTorch_CPU_LIBRARY torch_cpu HINTS ${_libtorch_hints} PATH_SUFFIXES lib)
if(LibTorch_CPU_LIBRARY)
  # The rest comes from beside that library, so that two installations are never mixed.
  cmake_path(GET LibTorch_CPU_LIBRARY PARENT_PATH _libtorch_lib)
  find_library(LibTorch_C10_LIBRARY c10 PATHS "${_libtorch_lib}" NO_DEFAULT_PATH)
  find_path(LibTorch_INCLUDE_DIR ATen/ATen.h PATHS "${_libtorch_lib}/../include" NO_DEFAULT_PATH)
endif()
if(LibTorch_INCLUDE_DIR)
  file(STRINGS "${LibTorch_INCLUDE_DIR}/torch/headeronly/version.h" _libtorch_version
       REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" _libtorch_version "${_libtorch_version}")
  list(JOIN _libtorch_version "." LibTorch_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_CPU_LIBRARY LibTorch_C10_LIBRARY LibTorch_INCLUDE_DIR
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE "Add your LibTorch, or torch.utils.cmake_prefix_path, to CMAKE_PREFIX_PATH")

if(LibTorch_FOUND AND NOT TARGET LibTorch::cpu)
  add_library(LibTorch::cpu INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibTorch::cpu INTERFACE
    "${LibTorch_INCLUDE_DIR}" "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
  target_link_libraries(LibTorch::cpu INTERFACE "${LibTorch_CPU_LIBRARY}" "${LibTorch_C10_LIBRARY}")
  target_compile_features(LibTorch::cpu INTERFACE cxx_std_20)
  # Clang 18 changed how it mangles this form of const_data_ptr<T>, which LibTorch 2.10 exports
  # under GCC's name.
  file(STRINGS "${LibTorch_INCLUDE_DIR}/ATen/core/TensorBase.h" _libtorch_enable_if
       REGEX "enable_if_t<std::is_const_v<T>")
  if(_libtorch_enable_if AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang"
     AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 18)
    target_compile_options(LibTorch::cpu INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-fclang-abi-compat=17>")
  endif()
endif()
