# Sets torch_version and torch_directory from Python's PyTorch, and Torch_DIR so that
# find_package(LibTorch) finds the same installation.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
    "import importlib.metadata as m, importlib.util as u
print(m.version('torch'), u.find_spec('torch').submodule_search_locations[0], sep=';')"
  OUTPUT_VARIABLE torch OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE exit_status ERROR_QUIET)
if(exit_status)
  message(FATAL_ERROR "shardcheck is compiled against your own PyTorch, which this build cannot "
    "see: either it is not installed, or pip's build isolation hides it. Run:\n"
    "  pip install torch scikit-build-core cmake ninja\n"
    "  pip install --no-build-isolation <the same directory or URL>\n")
endif()
list(POP_FRONT torch torch_version torch_directory)
set(Torch_DIR "${torch_directory}/share/cmake/Torch")
