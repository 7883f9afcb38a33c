# nvcc with a host compiler that it accepts: it rejects GCC 16, and one environment holds one GCC.
name: shardcheck-nvcc
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=14
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
