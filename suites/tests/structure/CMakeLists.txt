# Tests of the source tree itself.
find_package(Python REQUIRED COMPONENTS Interpreter)
add_test(NAME structure.include_order COMMAND Python::Interpreter -m pytest -q -p no:cacheprovider
         "${CMAKE_CURRENT_SOURCE_DIR}/include_order_test.py")
set_tests_properties(structure.include_order PROPERTIES LABELS structure)

# nvcc has no C++23 mode, so the build fails unless every installed header compiles as C++20.
get_property(components GLOBAL PROPERTY SHARDCHECK_COMPONENTS)
list(REMOVE_ITEM components cli)
list(TRANSFORM components PREPEND shardcheck_)
set(includes "#if __cplusplus != 202002L\n#error The targets raise the C++ standard\n#endif\n")
foreach(target IN LISTS components)
  get_property(headers TARGET ${target} PROPERTY HEADER_SET)
  list(TRANSFORM headers REPLACE "^.*/include/(.*)$" "#include <\\1>\n")
  string(APPEND includes ${headers})
endforeach()
file(CONFIGURE OUTPUT installed_headers.cpp CONTENT "@includes@" @ONLY)
add_library(installed_headers OBJECT "${CMAKE_CURRENT_BINARY_DIR}/installed_headers.cpp")
target_link_libraries(installed_headers PRIVATE ${components})
