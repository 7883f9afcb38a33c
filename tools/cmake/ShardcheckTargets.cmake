# How shardcheck's own targets are built. No flag set here reaches a program that links them.

# Sets the options that a target must share with its precompiled header.
function(_shardcheck_set_compile_options target)
  # Installed headers stay C++20, because nvcc has no C++23 mode.
  target_compile_features(${target} PUBLIC cxx_std_20 PRIVATE cxx_std_23)
  target_compile_options(${target} PRIVATE -fPIC)
  set(unoptimized "$<NOT:$<CONFIG:Release,RelWithDebInfo,MinSizeRel>>")
  if(SHARDCHECK_BUILD_TESTS OR SHARDCHECK_BUILD_MESH_TESTS)
    # Option structs are initialized in part by design, and LibTorch indexes with int64_t.
    target_compile_options(${target} PRIVATE
      -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare "$<${unoptimized}:-Og>")
  else()
    # The reference stays exact and fast under any user flags.
    target_compile_options(${target} PRIVATE -w -fno-fast-math "$<${unoptimized}:-O2>")
  endif()
  # Makes a precompiled header from the compiler cache valid in another clone.
  target_compile_options(${target} PRIVATE
    "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp -Xclang -fmodules-embed-all-files>")
  set_target_properties(${target} PROPERTIES
    CXX_EXTENSIONS OFF DEFINE_SYMBOL "" VISIBILITY_INLINES_HIDDEN ON)
  target_link_libraries(${target} PRIVATE LibTorch::cpu Threads::Threads)
endfunction()

# shardcheck_add_pch(NAME HEADER ...)
# Adds a precompiled header, which is built once for all targets that name it.
function(shardcheck_add_pch name)
  set(source "${PROJECT_BINARY_DIR}/pch/${name}.cpp")
  file(CONFIGURE OUTPUT "${source}" CONTENT "")
  add_library(shardcheck_pch_${name} OBJECT EXCLUDE_FROM_ALL "${source}")
  _shardcheck_set_compile_options(shardcheck_pch_${name})
  target_precompile_headers(shardcheck_pch_${name} PRIVATE ${ARGN})
endfunction()

# shardcheck_add_sources(TARGET PCH name DIRECTORIES directory ... [UNITY_GROUPS regex ...])
# Compiles the .cpp files under the directories into TARGET. GCC spends about 10 s on LibTorch's and
# std::format's templates in each translation unit, so they form one unity source, and names in their
# anonymous namespaces must differ. To compile a large target in parallel, each regex selects
# subdirectories that form a further unity source.
function(shardcheck_add_sources target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" PCH "DIRECTORIES;UNITY_GROUPS")
  _shardcheck_set_compile_options(${target})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(directory IN LISTS arg_DIRECTORIES)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}"
         "${directory}/*.cpp")
    target_sources(${target} PRIVATE ${sources})
    foreach(source IN LISTS sources)
      set(group main)
      foreach(regex IN LISTS arg_UNITY_GROUPS)
        if(source MATCHES "^${directory}/(${regex})/")
          string(MAKE_C_IDENTIFIER "${regex}" group)
        endif()
      endforeach()
      # Highway includes such a file once for each SIMD target, so it must be compiled alone.
      file(STRINGS "${source}" is_highway_source REGEX "foreach_target.h")
      if(NOT is_highway_source)
        set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
      endif()
    endforeach()
  endforeach()
  target_precompile_headers(${target} REUSE_FROM shardcheck_pch_${arg_PCH})
endfunction()

# shardcheck_export(NAME [HEADERS header ...])
# Makes the target shardcheck_NAME part of the package, as shardcheck::NAME, with the given headers
# from include/. Inside another project it is built only if a target there uses it.
function(shardcheck_export name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" HEADERS)
  set(target shardcheck_${name})
  get_target_property(type ${target} TYPE)
  if(type STREQUAL "EXECUTABLE")
    add_executable(shardcheck::${name} ALIAS ${target})
  else()
    add_library(shardcheck::${name} ALIAS ${target})
  endif()
  if(arg_HEADERS)
    target_sources(${target} PUBLIC FILE_SET HEADERS BASE_DIRS include FILES ${arg_HEADERS})
  endif()
  set_property(GLOBAL APPEND PROPERTY SHARDCHECK_COMPONENTS ${name})
  if(NOT SHARDCHECK_INSTALL)
    set_target_properties(${target} PROPERTIES EXCLUDE_FROM_ALL ON)
    return()
  endif()
  file(RELATIVE_PATH bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} INSTALL_RPATH_USE_LINK_PATH ON)
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "$ORIGIN" "$ORIGIN/${bin_to_lib}")
  install(TARGETS ${target} EXPORT shardcheckTargets COMPONENT runtime
          FILE_SET HEADERS COMPONENT development)
endfunction()

# shardcheck_add_library(NAME PCH name [EXCLUDE_HEADERS header ...] [UNITY_GROUPS regex ...])
# Adds shardcheck::NAME from include/ and src/ of the calling directory. Libraries are shared so
# that a program and its plug-ins see one copy of each.
function(shardcheck_add_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" PCH "EXCLUDE_HEADERS;UNITY_GROUPS")
  set(target shardcheck_${name})
  add_library(${target} SHARED)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS include/*.h)
  list(REMOVE_ITEM headers ${arg_EXCLUDE_HEADERS})
  shardcheck_export(${name} HEADERS ${headers})
  shardcheck_add_sources(${target} PCH ${arg_PCH} DIRECTORIES src UNITY_GROUPS ${arg_UNITY_GROUPS})
  target_include_directories(${target} PRIVATE src)
  target_link_libraries(${target} PUBLIC LibTorch::cpu)
endfunction()

set(SHARDCHECK_PCH_COMMON <algorithm> <format> <functional> <map> <numeric> <optional> <random>
  <ranges> <span> <string> <vector> <ATen/core/Tensor.h>)
set(SHARDCHECK_PCH_C10D ${SHARDCHECK_PCH_COMMON} <ATen/ATen.h>
  <torch/csrc/distributed/c10d/ProcessGroup.hpp> <torch/csrc/autograd/custom_function.h>)
shardcheck_add_pch(tensor ${SHARDCHECK_PCH_COMMON})
shardcheck_add_pch(c10d ${SHARDCHECK_PCH_C10D})
