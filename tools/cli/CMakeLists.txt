# The command is a library with a minimal main, so that the Python package can run it too.
shardcheck_add_library(command PCH c10d)
target_link_libraries(shardcheck_command
  PUBLIC shardcheck::fixtures
  PRIVATE shardcheck::strategies shardcheck::faults CLI11::CLI11 nlohmann_json::nlohmann_json)
file(CONFIGURE OUTPUT version.h
     CONTENT "#define SHARDCHECK_VERSION \"@PROJECT_VERSION@\"\n" @ONLY)

# The built-in edge-case reports are compiled in, so the command needs no data directory.
file(GLOB reports CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/suites/reports/*.json")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${reports})
set(entries "")
foreach(report IN LISTS reports)
  cmake_path(GET report STEM LAST_ONLY name)
  file(READ "${report}" text)
  string(APPEND entries "{\"${name}\", R\"report(${text})report\"},\n")
endforeach()
file(CONFIGURE OUTPUT builtin_reports.inc CONTENT "@entries@" @ONLY)
target_include_directories(shardcheck_command PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")

add_executable(shardcheck_cli main.cpp)
shardcheck_export(cli)
set_target_properties(shardcheck_cli PROPERTIES OUTPUT_NAME shardcheck)
target_link_libraries(shardcheck_cli PRIVATE shardcheck::command)
if(SHARDCHECK_BUILD_TESTS)
  # The tests run the command, even in a build that does not install it.
  set_target_properties(shardcheck_cli PROPERTIES EXCLUDE_FROM_ALL OFF)
endif()
