#include <shardcheck/internal/cli.h>

#include <unistd.h>

#include <cstdio>

namespace {

constexpr const char* python_main = R"(import sys
try:
    from shardcheck.__main__ import main
except ImportError as error:
    print("shardcheck: a .py file needs the Python package:", error, file=sys.stderr)
    sys.exit(2)
sys.exit(main()))";

/// Unwinds `run_command`, which restores stdout. It is not a std::exception, so it is not reported.
struct PythonRequired {};

/// Replaces this process with the Python package's command, which can load .py files. Returns an
/// exit status only if that fails.
int exec_python_cli(int argc, char** argv) {
  std::vector<const char*> arguments = {"python3", "-c", python_main};
  arguments.insert(arguments.end(), argv + 1, argv + argc + 1);
  execvp(arguments[0], const_cast<char* const*>(arguments.data()));
  std::fputs("shardcheck: a .py file needs python3, which is not on PATH\n", stderr);
  return 2;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const int status =
        shardcheck::run_command({argv + 1, argv + argc}, [](const std::string& name) {
          if (name.ends_with(".py") || name.find(".py:") != std::string::npos) {
            throw PythonRequired();
          }
          return nullptr;
        });
    dup2(STDERR_FILENO, STDOUT_FILENO);  // A plug-in's exit handlers must not append to the report.
    return status;
  } catch (const PythonRequired&) {
    return exec_python_cli(argc, argv);
  }
}
