# shellcheck shell=bash
# Sourced by the scripts beside it. Creates and enters the project's environment, and defines
# `build`. Everything here prints to stderr, so that stdout belongs to the command that follows.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/shardcheck
preset=${SHARDCHECK_PRESET:-default}
build_dir=$root/build/$preset

# create_environment PREFIX RECIPE_TEXT
create_environment() {
  local tool
  for tool in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
    command -v "$tool" >/dev/null || continue
    echo "shardcheck: creating the environment in $1 (once)"
    rm -rf "$1"
    echo "$2" >"$1.yml"
    "$tool" env create --yes --quiet --prefix "$1" --file "$1.yml" || exit 2
    touch "$1/.complete"
    return
  done
  echo "shardcheck needs micromamba, mamba or conda to install its toolchain, and found none."
  echo "Get micromamba (one file, no root): https://mamba.readthedocs.io/en/latest/installation/"
  exit 2
}

# get_environment RECIPE_TEXT: prints the prefix of that environment, and creates it if needed. The
# prefix is named after the recipe, so that clones on different commits each find their own.
get_environment() {
  local directory
  directory=$cache/env-$(sha256sum <<<"$1" | cut -c1-12)
  if [[ ! -f $directory/.complete ]]; then
    mkdir -p "$cache"
    (
      flock 9
      [[ -f $directory/.complete ]] || create_environment "$directory" "$1"
    ) 9>"$cache/.lock" >&2 </dev/null || exit 2
  fi
  echo "$directory"
}

# build [TARGET ...]: brings the targets up to date, or everything if none is named.
build() {
  mkdir -p "$build_dir"
  (
    flock 9 # Ranks under mpiexec all arrive here at once.
    cd "$root" || exit
    if [[ ! -f $build_dir/build.ninja ]] || ! grep -qsF "$prefix" "$build_dir/CMakeCache.txt"; then
      cmake --preset "$preset" --fresh --log-level=WARNING || exit 2
    fi
    local quiet=(--quiet)
    if [[ -t 2 ]] || [[ ! -f $build_dir/.ninja_log ]]; then quiet=(); fi
    ninja -C "$build_dir" -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" "${quiet[@]}" "$@" || exit 2
  ) 9>"$build_dir/.lock" >&2 </dev/null
}

if [[ $preset == cuda ]]; then
  # The solver would otherwise reject CUDA packages on a machine without a driver.
  export CONDA_OVERRIDE_CUDA=13.0
  prefix=$(get_environment "$(<"$root/ci/cuda-environment.yml")
  - python=${PYTHON_VERSION:-3.12}
  - pip: ['${TORCH:-torch==2.11.0}', cloudpickle, numpy, pytest, safetensors]") || exit 2
  nvcc_prefix=$(get_environment "$(<"$root/ci/nvcc-environment.yml")") || exit 2
  export CUDAToolkit_ROOT=$nvcc_prefix
  export CUDACXX=$nvcc_prefix/bin/nvcc
  export CUDAHOSTCXX=$nvcc_prefix/bin/g++
else
  prefix=$(get_environment "$(<"$root/ci/environment.yml")") || exit 2
fi

export PATH=$build_dir/bin:$prefix/bin:$PATH
export PYTHONPATH=$build_dir/python${PYTHONPATH:+:$PYTHONPATH}
export CMAKE_PREFIX_PATH=$prefix
export SHARDCHECK_CACHE=$cache
# Paths relative to the clone, and the sloppiness that precompiled headers need, let every clone
# share one compiler cache.
export CCACHE_DIR=$cache/ccache
export CCACHE_BASEDIR=$root
export CCACHE_NOHASHDIR=1
export CCACHE_DEPEND=1
export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
