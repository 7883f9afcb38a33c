# Substitutes for NVIDIA's driver library by using its soname.
add_library(fake_driver SHARED fake_driver.cpp)
target_compile_features(fake_driver PRIVATE cxx_std_23)
set_target_properties(fake_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/fake")

shardcheck_add_tests(cuda_driver fake_driver shardcheck::gtest shardcheck::nccl_sim)
get_target_property(sources cuda_driver_test SOURCES)
list(FILTER sources EXCLUDE REGEX "fake_driver.cpp$")
set_target_properties(cuda_driver_test PROPERTIES SOURCES "${sources}")
