name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/shardcheck/ccache
            ~/.cache/shardcheck/tidy
          key: build-${{ hashFiles('ci/environment.yml') }}-${{ github.sha }}
          restore-keys: build-${{ hashFiles('ci/environment.yml') }}-
      - run: .ci/run

  packaging:
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: compiler
          create-args: gxx=16.2
      - run: ci/packaging
        shell: bash -el {0}
