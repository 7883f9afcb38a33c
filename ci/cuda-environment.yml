# What ci/cuda and ci/gpu-bundle build with. ci/setup.sh adds Python and a PyTorch wheel.
name: shardcheck-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=16.2
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - patchelf
  - eigen=5.0.1
  - libhwy=1.4.0
  - cli11=2.7
  - nlohmann_json=3.12
  - gtest=1.18
  - pip=26
