cmake_minimum_required(VERSION 4.4)
project(shardcheck VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Checks sharded attention against an exact reference on a simulated mesh")

if(NOT (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 16)
   AND NOT (CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 22))
  message(FATAL_ERROR "shardcheck requires GCC 16 or Clang 22, got ${CMAKE_CXX_COMPILER_ID} "
    "${CMAKE_CXX_COMPILER_VERSION} (${CMAKE_CXX_COMPILER}). Set CXX to one of them, such as the "
    "g++ of conda-forge's gxx package.")
endif()

option(SHARDCHECK_BUILD_TESTS "Build shardcheck's own tests, benchmarks and examples" OFF)
option(SHARDCHECK_BUILD_MESH_TESTS "Build only the tests of the mesh and its devices" OFF)
option(SHARDCHECK_BUILD_PYTHON "Build the Python package" ${SHARDCHECK_BUILD_TESTS})
option(SHARDCHECK_CUDA "Build the nccl backend, which requires a CUDA LibTorch and toolkit" OFF)
option(SHARDCHECK_INSTALL "Build every library, and install them" ${PROJECT_IS_TOP_LEVEL})
if(NOT PROJECT_IS_TOP_LEVEL)
  set(default_adapters gtest)
endif()
set(SHARDCHECK_ADAPTERS "${default_adapters}" CACHE STRING
    "Of gtest and benchmark, those whose framework is fetched if it is not installed")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/tools/cmake")

include(GNUInstallDirs)
if(SHARDCHECK_BUILD_PYTHON)
  include(tools/python/PyTorch.cmake)
endif()
include(ShardcheckDependencies)
include(ShardcheckMeshTests)
include(ShardcheckReports)
include(ShardcheckTargets)
if(SHARDCHECK_BUILD_TESTS OR SHARDCHECK_BUILD_MESH_TESTS)
  enable_testing()
endif()

# Each directory uses only those before it.
add_subdirectory(reference)
add_subdirectory(distributed)
add_subdirectory(fixtures)
add_subdirectory(suites)
add_subdirectory(tools)
if(SHARDCHECK_BUILD_TESTS)
  add_subdirectory(examples/cpp)
  add_subdirectory(suites/tests/structure) # Last, because it inspects all targets.
endif()

if(SHARDCHECK_INSTALL)
  include(ShardcheckPackage)
endif()
