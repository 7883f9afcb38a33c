#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace shardcheck {

struct MeshAxis {
  std::string name;
  int size = 1;

  bool operator==(const MeshAxis&) const = default;
};

/// The shape of a device mesh: a world size, or named axes in row-major order.
///
///     Mesh flat = 4;
///     Mesh grid = {{"ring", 2}, {"ulysses", 3}};  // rank 4 is ring 1, ulysses 1
struct Mesh {
  Mesh(int world_size = 2) : axes{{"", world_size}} {}
  Mesh(std::initializer_list<MeshAxis> named_axes) : axes(named_axes) {}

  /// A mesh constructed from a world size has one unnamed axis.
  std::vector<MeshAxis> axes;

  /// Returns the world size: the product of the axis sizes.
  int size() const;
  /// Returns the ranks whose coordinate differs from that of `rank` only along `axis`, in ascending
  /// order and including `rank`. Throws std::invalid_argument for an unknown `axis`.
  std::vector<int> get_axis_ranks(std::string_view axis, int rank) const;

  bool operator==(const Mesh&) const = default;
};

/// The maximum world size of a mesh.
inline constexpr int max_ranks = 4096;

/// Throws std::invalid_argument if `mesh` has no axes, a world size outside [1, max_ranks] or a
/// duplicate axis name.
void validate_mesh(const Mesh& mesh);

}  // namespace shardcheck
