# Tests spend their time in the libraries, so they are compiled unoptimized, which is much faster.
add_compile_options(-O0)
shardcheck_add_pch(test ${SHARDCHECK_PCH_C10D} <gtest/gtest.h> <gmock/gmock.h>)
target_link_libraries(shardcheck_pch_test PRIVATE GTest::gmock)

# shardcheck_add_tests(NAME LIBRARY ...)
# Adds the program NAME_test from the calling directory. Each GoogleTest suite is one ctest test,
# because every process pays for loading LibTorch.
function(shardcheck_add_tests name)
  set(target ${name}_test)
  add_executable(${target})
  shardcheck_add_sources(${target} PCH test DIRECTORIES .)
  target_link_libraries(${target} PRIVATE GTest::gmock GTest::gtest_main ${ARGN})
  get_property(skipped_run_regex GLOBAL PROPERTY SHARDCHECK_SKIPPED_RUN_REGEX)
  get_property(no_pass_regex GLOBAL PROPERTY SHARDCHECK_NO_PASS_REGEX)
  discover_tests(COMMAND ${target}
    DISCOVERY_ARGS --gtest_list_tests --gtest_filter=-DISABLED_*
    DISCOVERY_MATCH "^([A-Za-z0-9_/]+)\\.( .*)?$"
    TEST_NAME "${name}.\\1"
    TEST_ARGS "--gtest_filter=\\1.*"
    TEST_PROPERTIES
      LABELS ${name}
      ENVIRONMENT_MODIFICATION GTEST_BRIEF=unset:
      FAIL_REGULAR_EXPRESSION "${no_pass_regex}"
      SKIP_REGULAR_EXPRESSION "${skipped_run_regex}")
endfunction()

if(SHARDCHECK_BUILD_TESTS)
  set(directories cli comparison compatibility faults fixtures layers reference strategies)
endif()
foreach(directory IN LISTS directories ITEMS cuda_driver devices distributed gpu)
  add_subdirectory(${directory})
endforeach()
