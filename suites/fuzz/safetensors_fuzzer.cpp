#include "properties.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  shardcheck::fuzzing::try_safetensors({data, size});
  return 0;
}
