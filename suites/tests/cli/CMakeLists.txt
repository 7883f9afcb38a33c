# End-to-end tests of the command, and of the manual's examples.
find_package(Python REQUIRED COMPONENTS Interpreter)
file(GLOB scripts CONFIGURE_DEPENDS *_test.py)
foreach(script IN LISTS scripts)
  cmake_path(GET script STEM name)
  string(REPLACE "_test" "" name ${name})
  add_test(NAME cli.${name} COMMAND Python::Interpreter -m pytest -q -p no:cacheprovider ${script})
  set_tests_properties(cli.${name} PROPERTIES LABELS cli
    ENVIRONMENT "SHARDCHECK_BUILD=${PROJECT_BINARY_DIR}")
endforeach()
