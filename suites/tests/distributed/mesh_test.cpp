#include <shardcheck/distributed/mesh.h>

#include <gmock/gmock.h>

#include <stdexcept>

namespace shardcheck {
namespace {

using testing::ElementsAre;

TEST(Mesh, RanksAreInRowMajorOrder) {
  const Mesh mesh = {{"ring", 2}, {"ulysses", 3}};
  EXPECT_EQ(mesh.size(), 6);
  EXPECT_THAT(mesh.get_axis_ranks("ulysses", 4), ElementsAre(3, 4, 5));
  EXPECT_THAT(mesh.get_axis_ranks("ring", 4), ElementsAre(1, 4));
  EXPECT_THROW(mesh.get_axis_ranks("tensor", 0), std::invalid_argument);
}

TEST(Mesh, InvalidShapesAreRejected) {
  EXPECT_THROW(validate_mesh(Mesh(0)), std::invalid_argument);
  EXPECT_THROW(validate_mesh(Mesh(max_ranks + 1)), std::invalid_argument);
  EXPECT_THROW(validate_mesh(Mesh{{"a", 2}, {"a", 2}}), std::invalid_argument);
}

}  // namespace
}  // namespace shardcheck
