// Partitions, placements and the reshape rule. A mesh is passed as the JSON of a case.

#include <shardcheck/distributed/reshape.h>
#include <shardcheck/placement_format.h>

#include "bindings.h"

namespace shardcheck::python {

void bind_sharding(py::module_& module) {
  module.def("index_maps", [](const std::string& partition, int64_t length, int world_size) {
    return index_maps(parse_enum<Partition>(partition, "partition"), length, world_size);
  });
  module.def("take_rows", &take_rows);
  module.def("gather_rows", [](const std::vector<at::Tensor>& shards, int64_t axis,
                               const std::vector<IndexMap>& maps,
                               int64_t length) { return gather_rows(shards, axis, maps, length); });
  py::class_<Sharding>(module, "Sharding")
      .def(py::init(
          [](std::vector<int64_t> shape, const std::string& placement, const std::string& json) {
            return Sharding(std::move(shape), parse_placement(placement), parse_case(json).mesh);
          }))
      .def("shard", &Sharding::shard)
      .def("reassemble",
           [](const Sharding& sharding, const std::vector<at::Tensor>& shards) {
             return sharding.reassemble(shards);
           })
      .def("reshape", [](const Sharding& sharding, const std::vector<int64_t>& shape) {
        const ReshapeResult result = reshaped(sharding, shape);
        return std::tuple(
            result.placement ? std::optional(to_text(*result.placement)) : std::nullopt,
            result.reason, resolve_shape(sharding.shape(), shape));
      });
}

}  // namespace shardcheck::python
