# shardcheck_add_benchmark(NAME LIBRARY ...) builds NAME_benchmark from the calling directory.
# Benchmarks are built with the tests, but ctest does not run them.
function(shardcheck_add_benchmark name)
  add_executable(${name}_benchmark)
  shardcheck_add_sources(${name}_benchmark PCH c10d DIRECTORIES .)
  target_link_libraries(${name}_benchmark PRIVATE benchmark::benchmark ${ARGN})
endfunction()

file(GLOB list_files CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list_file IN LISTS list_files)
  cmake_path(GET list_file PARENT_PATH directory)
  add_subdirectory("${directory}")
endforeach()
