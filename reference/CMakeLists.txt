shardcheck_add_library(reference PCH tensor)
target_link_libraries(shardcheck_reference PRIVATE Eigen3::Eigen hwy::hwy)
