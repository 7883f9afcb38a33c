#include <shardcheck/distributed/mesh.h>

#include <format>
#include <set>
#include <stdexcept>

namespace shardcheck {

int Mesh::size() const {
  int world_size = 1;
  for (const MeshAxis& axis : axes) {
    world_size *= axis.size;
  }
  return world_size;
}

std::vector<int> Mesh::get_axis_ranks(std::string_view axis, int rank) const {
  int stride = size();
  for (const MeshAxis& candidate : axes) {
    stride /= candidate.size;
    if (candidate.name == axis) {
      const int first_rank = rank - (rank / stride % candidate.size) * stride;
      std::vector<int> ranks(candidate.size);
      for (int i = 0; i < candidate.size; ++i) {
        ranks[i] = first_rank + i * stride;
      }
      return ranks;
    }
  }
  throw std::invalid_argument(std::format("mesh: there is no axis named '{}'", axis));
}

void validate_mesh(const Mesh& mesh) {
  if (mesh.axes.empty()) {
    throw std::invalid_argument("mesh must have a world size or at least one axis, got no axes");
  }
  int64_t world_size = 1;
  std::set<std::string> names;
  for (const MeshAxis& axis : mesh.axes) {
    world_size *= axis.size;
    if (axis.size < 1 || world_size > max_ranks) {
      throw std::invalid_argument(
          std::format("mesh{}{} must be positive and keep the world size <= {}, got {}",
                      axis.name.empty() ? "" : ".", axis.name, max_ranks, axis.size));
    }
    if (!names.insert(axis.name).second) {
      throw std::invalid_argument(
          std::format("mesh axis names must be unique, got '{}' twice", axis.name));
    }
  }
}

}  // namespace shardcheck
