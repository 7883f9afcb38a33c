# Everything that building, testing and linting shardcheck needs. The scripts in ci/ create it.
name: shardcheck
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Toolchain. GCC builds the project; Clang is for clang-tidy, the sanitizers and libFuzzer.
  - gxx=16.2
  - clangxx=22.1.0
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  # Libraries
  - pytorch=2.14.1=cpu*
  - eigen=5.0.1
  - libhwy=1.4.0
  - mpich=5.0.2
  - cli11=2.7
  - nlohmann_json=3.12
  # Only the headers of these are used: the NCCL simulator is built against the real nccl.h.
  - nccl=2.32
  - cuda-cudart-dev=12.9
  - cuda-crt-dev_linux-64=12.9
  # Tests and benchmarks
  - gtest=1.18
  - benchmark=1.9.5
  # Python
  - python=3.13
  - pip=26
  - numpy=2.5
  - scikit-build-core=1.1
  - cloudpickle=3.1
  - pytest=9.1
  # Linters
  - clang-tools=22.1.0
  - ruff=0.16
  - shellcheck=0.11
  - actionlint=1.7
  - pip:
      - safetensors==0.8.*
      - mypy==2.5.*
