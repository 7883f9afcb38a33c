# The small dependencies: each is used where it is installed, and otherwise fetched at the version
# pinned here. To build offline, set FETCHCONTENT_SOURCE_DIR_<NAME> to a directory with its source,
# where NAME is EIGEN, HIGHWAY, JSON, CLI11, GOOGLETEST or BENCHMARK.
include_guard(GLOBAL)
include(FetchContent)

# _shardcheck_fetch_dependency(NAME REPOSITORY TAG [argument of FetchContent_Declare ...]): sets `source_dir`.
function(_shardcheck_fetch_dependency name repository tag)
  message(STATUS "shardcheck: ${name} is not installed; using ${tag} from source")
  # These stay inside the function, and the dependencies' option() calls defer to them.
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  set(CMAKE_POLICY_DEFAULT_CMP0126 NEW)
  set(BUILD_SHARED_LIBS OFF)
  set(BUILD_TESTING OFF)
  set(CMAKE_POSITION_INDEPENDENT_CODE ON)
  set(CMAKE_COMPILE_WARNING_AS_ERROR OFF)
  foreach(option HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES HWY_ENABLE_INSTALL HWY_ENABLE_TESTS
                 INSTALL_GTEST BENCHMARK_ENABLE_INSTALL
                 BENCHMARK_ENABLE_TESTING BENCHMARK_ENABLE_WERROR)
    set(${option} OFF)
  endforeach()
  FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON SYSTEM
                       ${ARGN})
  FetchContent_MakeAvailable(${name})
  set(source_dir "${${name}_SOURCE_DIR}" PARENT_SCOPE)
endfunction()

# _shardcheck_find_dependency(NAME): looks for an installed dependency. Sets `target` to the target that it
# gives, and `source` to the arguments with which _shardcheck_fetch_dependency gets it otherwise.
function(_shardcheck_find_dependency name)
  # The target, the package and its minimum version; then the name, repository and tag to fetch.
  set(eigen Eigen3::Eigen Eigen3 5
    eigen https://gitlab.com/libeigen/eigen.git 5.0.1
    SOURCE_SUBDIR none) # Only the headers: Eigen's own build is slow to configure.
  set(highway hwy::hwy hwy 1.4
    highway https://github.com/google/highway.git 1.4.0)
  set(json nlohmann_json::nlohmann_json nlohmann_json 3.12
    json https://github.com/nlohmann/json.git v3.12.0)
  set(cli11 CLI11::CLI11 CLI11 2.6
    cli11 https://github.com/CLIUtils/CLI11.git v2.7.2)
  set(gtest GTest::gtest GTest 1.12
    googletest https://github.com/google/googletest.git v1.18.0)
  set(benchmark benchmark::benchmark benchmark 1.8
    benchmark https://github.com/google/benchmark.git v1.9.5)

  set(fields ${${name}})
  list(POP_FRONT fields target package version)
  set(target ${target} PARENT_SCOPE)
  set(source ${fields} PARENT_SCOPE)
  if(NOT TARGET ${target})
    find_package(${package} ${version} QUIET CONFIG)
  endif()
endfunction()

# shardcheck_provide(NAME): makes sure that the targets of a dependency exist.
function(shardcheck_provide name)
  _shardcheck_find_dependency(${name})
  if(TARGET ${target})
    return()
  endif()
  _shardcheck_fetch_dependency(${source})
  if(name STREQUAL "eigen")
    add_library(Eigen3::Eigen INTERFACE IMPORTED)
    target_include_directories(Eigen3::Eigen INTERFACE "${source_dir}")
  elseif(name MATCHES "^(highway|gtest)$")
    set_property(DIRECTORY "${source_dir}" PROPERTY EXCLUDE_FROM_ALL ON)
  endif()
  if(name STREQUAL "highway" AND NOT TARGET hwy::hwy)
    add_library(hwy::hwy ALIAS hwy)
  endif()
endfunction()

# shardcheck_provide_adapters([gtest] [benchmark]): provides the frameworks of the named adapters,
# and finds the others if they are installed.
function(shardcheck_provide_adapters)
  foreach(adapter gtest benchmark)
    if(adapter IN_LIST ARGN)
      shardcheck_provide(${adapter})
    else()
      _shardcheck_find_dependency(${adapter})
    endif()
  endforeach()
endfunction()
