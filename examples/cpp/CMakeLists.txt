# Uses an installed shardcheck or, with -DSHARDCHECK_GIT=URL, fetches it.
cmake_minimum_required(VERSION 4.4)
project(my_attention LANGUAGES CXX)
enable_testing()

if(SHARDCHECK_GIT)
  include(FetchContent)
  FetchContent_Declare(shardcheck GIT_REPOSITORY ${SHARDCHECK_GIT} GIT_TAG main)
  FetchContent_MakeAvailable(shardcheck)
elseif(NOT TARGET shardcheck::gtest)
  find_package(shardcheck REQUIRED COMPONENTS gtest strategies)
endif()

add_executable(attention_test attention_test.cpp)
target_link_libraries(attention_test PRIVATE shardcheck::gtest)
shardcheck_add_mesh_tests(attention_test RANKS 3 4 BACKENDS threads processes LABELS examples)
shardcheck_add_reports(reports TARGET attention_test LABELS examples)

add_library(mine MODULE plugin.cpp)
target_link_libraries(mine PRIVATE shardcheck::strategies)
