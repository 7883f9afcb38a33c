# With SHARDCHECK_FUZZ, which the asan preset sets, each file is a libFuzzer program. Without it
# they are only compiled.
if(SHARDCHECK_FUZZ)
  # Unity sources take no per-file flags, so the whole library gets coverage instrumentation.
  target_compile_options(shardcheck_fixtures PRIVATE
    -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp)
endif()

foreach(name case_fuzzer safetensors_fuzzer)
  if(SHARDCHECK_FUZZ)
    add_executable(${name} ${name}.cpp)
    # libFuzzer puts libraries ahead of a shared sanitizer runtime, which must come first.
    target_link_options(${name} PRIVATE -fsanitize=fuzzer -static-libsan)
  else()
    add_library(${name} OBJECT ${name}.cpp)
  endif()
  shardcheck_add_sources(${name} PCH tensor)
  target_link_libraries(${name} PRIVATE shardcheck::fixtures)
endforeach()
