# shardcheck_require_results(TEST)
#
# GoogleTest succeeds when its filter matches nothing, and when every test is skipped. This makes
# ctest fail TEST in the first case, and show it as skipped in the second.
#
# The summary lists any failed tests directly after the skipped ones. A brief summary lists neither,
# so GTEST_BRIEF is unset, and with --gtest_brief a run in which no test passed is a failure.
block()
  string(ASCII 27 escape)
  set(color "(${escape}[^m]*m)?")
  set(no_pass "PASSED  . ${color}0 tests[.]\n")
  set(skip_line "${color}.  SKIPPED [^\n]*")
  set_property(GLOBAL PROPERTY SHARDCHECK_NO_PASS_REGEX "${no_pass}")
  set_property(GLOBAL PROPERTY SHARDCHECK_SKIPPED_RUN_REGEX
    "${no_pass}${skip_line}listed below:\n(${skip_line}\n)+(\n|$)")
endblock()
function(shardcheck_require_results test)
  get_property(no_pass_regex GLOBAL PROPERTY SHARDCHECK_NO_PASS_REGEX)
  get_property(skipped_run_regex GLOBAL PROPERTY SHARDCHECK_SKIPPED_RUN_REGEX)
  set_tests_properties(${test} PROPERTIES
    FAIL_REGULAR_EXPRESSION "${no_pass_regex}" SKIP_REGULAR_EXPRESSION "${skipped_run_regex}")
  set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT_MODIFICATION GTEST_BRIEF=unset:)
endfunction()

# shardcheck_add_mesh_tests(TARGET RANKS n ... [BACKENDS backend ...] [FILTER gtest_filter]
#                           [NAME prefix] [LABELS label ...])
#
# Adds the ctest test PREFIX.BACKEND.N for each backend and number of ranks. It runs the GoogleTest
# program TARGET on those of its cases that have N ranks. The backend defaults to `processes` and
# the prefix to TARGET. Each test is labeled with its backend and ranks-N, and claims the
# processors that it uses, so `ctest -j` does not overload the machine.
#
# `mpi` and `nccl` are started by MPIEXEC_EXECUTABLE.
function(shardcheck_add_mesh_tests target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "FILTER;NAME" "RANKS;BACKENDS;LABELS")
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_RANKS MATCHES "^[1-9][0-9]*(;[1-9][0-9]*)*$")
    message(FATAL_ERROR "Expected shardcheck_add_mesh_tests(${target} RANKS n ...), got: ${ARGN}")
  endif()
  if(NOT arg_BACKENDS)
    set(arg_BACKENDS processes)
  endif()
  if(NOT arg_NAME)
    set(arg_NAME ${target})
  endif()
  if(NOT arg_FILTER)
    set(arg_FILTER "*")
  endif()

  foreach(backend IN LISTS arg_BACKENDS)
    if(backend MATCHES "^(mpi|nccl)$")
      find_program(MPIEXEC_EXECUTABLE mpiexec REQUIRED)
    elseif(NOT backend MATCHES "^(threads|processes|spawn)$")
      message(FATAL_ERROR
        "BACKENDS must be among threads, processes, spawn, mpi and nccl, got '${backend}'")
    endif()
    foreach(ranks IN LISTS arg_RANKS)
      set(launcher "")
      set(processors ${ranks})
      if(backend STREQUAL "threads")
        set(processors 1) # Thread ranks share one core.
      elseif(backend MATCHES "^(mpi|nccl)$")
        set(launcher "${MPIEXEC_EXECUTABLE}" -n ${ranks} ${MPIEXEC_PREFLAGS})
      endif()
      set(name ${arg_NAME}.${backend}.${ranks})
      add_test(NAME ${name}
               COMMAND ${launcher} "$<TARGET_FILE:${target}>" "--gtest_filter=${arg_FILTER}")
      set(labels ${backend} ranks-${ranks} ${arg_LABELS})
      set_tests_properties(${name} PROPERTIES
        PROCESSORS ${processors}
        LABELS "${labels}"
        ENVIRONMENT "SHARDCHECK_BACKEND=${backend};SHARDCHECK_RANKS=${ranks};OMP_NUM_THREADS=1")
      shardcheck_require_results(${name})
    endforeach()
  endforeach()
endfunction()
