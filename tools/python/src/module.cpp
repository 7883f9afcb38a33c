#include "bindings.h"

PYBIND11_MODULE(_core, module) {
  using namespace shardcheck::python;
  module.doc() = "The C++ library. Cases, contracts and reports are passed as JSON.";
  bind_ranks(module);
  bind_checks(module);
  bind_attention(module);
  bind_equivalence(module);
  bind_reference(module);
  bind_sharding(module);
}
