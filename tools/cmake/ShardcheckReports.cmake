# shardcheck_add_reports(DIRECTORY [TARGET test_program] [LABELS label ...])
#
# Adds a ctest test, report.NAME, for each edge-case report NAME.json in DIRECTORY. It passes when the
# report's case gets the verdict that the report expects.
#
# Without TARGET, `shardcheck repro` replays the report. With it, the test of that GoogleTest program
# which saved the report does.
function(shardcheck_add_reports directory)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" TARGET LABELS)
  cmake_path(ABSOLUTE_PATH directory)
  file(GLOB reports CONFIGURE_DEPENDS "${directory}/*.json")
  if(NOT arg_TARGET AND TARGET shardcheck_cli)
    set_target_properties(shardcheck_cli PROPERTIES EXCLUDE_FROM_ALL OFF)
  endif()
  foreach(report IN LISTS reports)
    cmake_path(GET report STEM LAST_ONLY name)
    if(arg_TARGET)
      set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${report}")
      file(READ "${report}" text)
      string(JSON test ERROR_VARIABLE error_message GET "${text}" test)
      if(error_message)
        message(FATAL_ERROR "${report} needs a \"test\" to run in ${arg_TARGET}: ${error_message}")
      endif()
      add_test(NAME "report.${name}" COMMAND ${arg_TARGET} "--gtest_filter=${test}")
      set_tests_properties("report.${name}" PROPERTIES ENVIRONMENT "SHARDCHECK_REPORT=${report}")
      shardcheck_require_results("report.${name}")
    else()
      add_test(NAME "report.${name}" COMMAND shardcheck::cli repro "${report}")
    endif()
    set_tests_properties("report.${name}" PROPERTIES LABELS "${arg_LABELS}")
  endforeach()
endfunction()
