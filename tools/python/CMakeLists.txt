# pybind11's headers come with PyTorch's. Only that copy can convert its ProcessGroup type.
find_library(SHARDCHECK_TORCH_PYTHON torch_python PATHS "${torch_directory}/lib" NO_DEFAULT_PATH REQUIRED)
shardcheck_add_pch(python ${SHARDCHECK_PCH_C10D} <torch/csrc/utils/pybind.h> <pybind11/functional.h>)
target_link_libraries(shardcheck_pch_python PRIVATE Python::Module)

Python_add_library(shardcheck_python MODULE WITH_SOABI)
shardcheck_add_sources(shardcheck_python PCH python DIRECTORIES src)
target_link_libraries(shardcheck_python PRIVATE shardcheck::command "${SHARDCHECK_TORCH_PYTHON}")
set_target_properties(shardcheck_pch_python shardcheck_python PROPERTIES CXX_VISIBILITY_PRESET hidden)

# The build tree holds an importable package: the module, and links to the Python sources.
set(package "${PROJECT_BINARY_DIR}/python/shardcheck")
set_target_properties(shardcheck_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY "${package}")
file(CONFIGURE OUTPUT "${package}/_built.py"
     CONTENT "VERSION = \"@PROJECT_VERSION@\"\nTORCH_VERSION = \"@torch_version@\"\n" @ONLY)
file(GLOB sources CONFIGURE_DEPENDS shardcheck/*)
list(FILTER sources EXCLUDE REGEX "/__pycache__$")
foreach(source IN LISTS sources)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK "${source}" "${package}/${name}" SYMBOLIC)
endforeach()

if(SKBUILD)
  set_target_properties(shardcheck_python PROPERTIES
    INSTALL_RPATH "$ORIGIN/lib" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS shardcheck_python LIBRARY DESTINATION shardcheck COMPONENT runtime)
  install(FILES "${package}/_built.py" DESTINATION shardcheck COMPONENT runtime)
endif()

if(SHARDCHECK_BUILD_TESTS OR SHARDCHECK_BUILD_MESH_TESTS)
  # All tests share one process, because importing PyTorch takes longer than most of the tests.
  add_test(NAME python COMMAND Python::Interpreter -m pytest -q
           "${PROJECT_SOURCE_DIR}/suites/tests/python" "${PROJECT_SOURCE_DIR}/examples/python")
  set_tests_properties(python PROPERTIES LABELS python
    ENVIRONMENT_MODIFICATION "PYTHONPATH=path_list_prepend:${PROJECT_BINARY_DIR}/python")
  if(CMAKE_CXX_FLAGS_RELEASE MATCHES "sanitize=address")
    # The interpreter is not instrumented, and does not free its own memory at exit. The tests
    # raise SIGSEGV deliberately.
    foreach(library libclang_rt.asan-${CMAKE_SYSTEM_PROCESSOR}.so libstdc++.so)
      execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=${library}
                      OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE)
      string(APPEND preload "${path}:")
    endforeach()
    set_tests_properties(python PROPERTIES
      ENVIRONMENT "LD_PRELOAD=${preload};ASAN_OPTIONS=detect_leaks=0:handle_segv=0")
  endif()
endif()
