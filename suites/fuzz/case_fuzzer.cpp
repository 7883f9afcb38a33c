#include "properties.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  shardcheck::fuzzing::check_case_parser({data, size});
  return 0;
}
