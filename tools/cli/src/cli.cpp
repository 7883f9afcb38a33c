#include <shardcheck/distributed/fresh_ranks.h>
#include <shardcheck/internal/cli.h>
#include <shardcheck/internal/file_io.h>
#include <shardcheck/serialization.h>

#include "output.h"
#include "registry.h"
#include "subcommands.h"
#include "version.h"

#include <CLI/CLI.hpp>

#include <cstdio>
#include <filesystem>
#include <format>
#include <print>
#include <sstream>
#include <stdexcept>

namespace shardcheck {
namespace {

using cli::CommandLineOptions;

constexpr const char* case_help =
    "A JSON file, key=value arguments, or a file with key=value overrides";

constexpr const char* help_footer = R"(Examples:
  shardcheck run ulysses                                  the quick sweep
  shardcheck run ring seq_lens=10,7 mesh=4 mask.causal=true backward=true
  shardcheck run fault/unmasked-padding                   show a failure report
  shardcheck plan seq_lens=10 mesh=4 partition=zigzag
  shardcheck inputs seq_lens=13 mesh=4 -o in              write inputs for your code, then:
  shardcheck compare --inputs in --outputs out

Main keys of a case (docs/cases.md has them all):
  seq_lens=10,7      unpadded length of each sequence; the only required key
  mesh=4             world size, or named axes: mesh.ring=2 mesh.ulysses=3
  partition=balanced or chunk, padded, zigzag, striped
  layout=bshd        or sbhd, bhsd, thd
  dtype=bf16         or fp16, fp32, fp64
  heads=4 kv_heads=4 head_dim=16 backward=false seed=0
  mask.causal=true mask.window=8,0 rope.pairing=half

Exit status: 0 all passed; 1 a fault was found; 2 invalid input, or an incomplete check.)";

/// Throws std::invalid_argument if an output path is not writable or is also an input file.
void check_output_paths(const CommandLineOptions& arguments) {
  for (const std::string& output : {arguments.save_path, arguments.html_path}) {
    if (!output.empty() && is_coordinator()) {
      check_writable(output);
    }
  }
  std::vector<std::string> input_paths = {arguments.contract, arguments.name};
  for (const auto& paths : {arguments.case_, arguments.inputs, arguments.outputs}) {
    input_paths.append_range(paths);
  }
  for (const std::string& output :
       {arguments.output_path, arguments.save_path, arguments.html_path}) {
    for (const std::string& input : input_paths) {
      if (std::error_code error; std::filesystem::equivalent(output, input, error)) {
        throw std::invalid_argument(output + ": is also an input, and would be overwritten");
      }
    }
  }
}

/// Parses a command line and runs its subcommand.
class CommandLineParser {
 public:
  CommandLineParser(const TargetLoader& loader, const ConfigureCheck& configure)
      : options_{.loader = loader, .configure = configure} {
    app_.set_version_flag("--version", "shardcheck " SHARDCHECK_VERSION);
    app_.get_formatter()->enable_footer_formatting(false);
    app_.footer(help_footer);
    app_.require_subcommand(0, 1);

    CLI::App* run =
        add_subcommand("run", "Check an implementation against the reference", cli::execute_run);
    run->add_option("IMPL", options_.name, "A name from `shardcheck list`, or LIBRARY.so:NAME")
        ->required();
    run->add_option("CASE", options_.case_, case_help);
    add_option(run, "--sweep", "quick|full", options_.sweep,
               "Run a sweep (the default without CASE). key=value arguments without seq_lens are "
               "set on each of its cases");
    add_launch_options(run);
    add_html_option(run);
    run->add_flag("--no-shrink", options_.no_shrink, "Report failing cases without shrinking them");
    add_option(run, "--save", "FILE", options_.save_path,
               "Save the first failure for `shardcheck repro`");

    add_subcommand("list", "List the implementations, faults and edge-case reports",
                   cli::execute_list);

    add_subcommand("plan", "Show each rank's tokens and fraction of the work", cli::execute_plan)
        ->add_option("CASE", options_.case_, case_help);

    CLI::App* repro = add_subcommand("repro", "Replay an edge-case report: the fault, then its fix",
                                     cli::execute_repro);
    repro->add_option("REPORT", options_.name, "A name from `shardcheck list`, or a file")
        ->required();
    add_launch_options(repro);
    add_html_option(repro);

    CLI::App* inputs = add_offline_subcommand(
        "inputs", "Write a case's inputs as safetensors, for code in any language",
        cli::execute_inputs);
    add_required_option(inputs, "-o", "DIR", options_.output_path, "The output directory");
    inputs->add_flag("--per-rank", options_.per_rank, "Write one file for each rank");
    add_option(inputs, "--store-as", "fp32|fp64", options_.storage_dtype,
               "Store the same values in a wider dtype, for a reader without bf16 support");

    CLI::App* reference = add_offline_subcommand(
        "reference", "Write the reference results for input files", cli::execute_reference);
    add_required_option(reference, "--inputs", "FILE ...", options_.inputs,
                        "q, k, v and, with backward, dout: one file, or one for each rank; "
                        "safetensors, .pt or one .npy per tensor");
    add_required_option(reference, "-o", "FILE", options_.output_path,
                        "The file for out, lse and any gradients, in fp64");

    CLI::App* compare = add_offline_subcommand("compare", "Compare output files with the reference",
                                               cli::execute_compare);
    add_required_option(compare, "--inputs", "FILE ...", options_.inputs,
                        "q, k, v and, with backward, dout: one file, one for each rank, or a "
                        "directory; safetensors, .pt or one .npy per tensor");
    add_required_option(compare, "--outputs", "FILE ...", options_.outputs,
                        "out, optionally lse and, with backward, dq, dk and dv: one file, one for "
                        "each rank, or a directory; the same formats as --inputs");
    add_html_option(compare);
  }

  int run_subcommand(const std::vector<std::string>& arguments) {
    check_subcommand(arguments);
    try {
      app_.parse(std::vector(arguments.rbegin(), arguments.rend()));
    } catch (const CLI::Success& help_or_version) {
      std::ostringstream text;
      const int status = app_.exit(help_or_version, text);
      const cli::ScopedOutput output(/*is_exclusive=*/false);
      cli::print_output(text.view());
      return status;
    }
    if (selected_handler_ == nullptr) {
      std::print(stderr, "{}", app_.help());
      return cli::no_result;
    }
    const cli::ScopedOutput output(/*is_exclusive=*/options_.json);
    check_output_paths(options_);
    return selected_handler_(options_);
  }

 private:
  using Handler = cli::ExitStatus (*)(const CommandLineOptions&);

  CLI::App* add_subcommand(const char* name, const char* description, Handler handler) {
    subcommand_names_.emplace_back(name);
    CLI::App* subcommand = app_.add_subcommand(name, description);
    subcommand->add_flag("--json", options_.json, "Print one JSON object");
    subcommand->callback([this, handler] { selected_handler_ = handler; });
    return subcommand;
  }

  CLI::App* add_offline_subcommand(const char* name, const char* description, Handler handler) {
    CLI::App* subcommand = add_subcommand(name, description, handler);
    subcommand->add_option("CASE", options_.case_, case_help);
    add_option(
        subcommand, "--contract", "CONTRACT", options_.contract,
        "A JSON file or key=value arguments, such as 'lse_base=two precision.narrow_sums=0'");
    return subcommand;
  }

  static CLI::Option* add_option(CLI::App* subcommand, const char* name, const char* value_name,
                                 auto& value, const char* description) {
    return subcommand->add_option(name, value, description)->option_text(value_name);
  }

  void add_html_option(CLI::App* subcommand) {
    add_option(subcommand, "--html", "FILE", options_.html_path, "Also write an HTML report");
  }

  void add_launch_options(CLI::App* subcommand) {
    add_option(subcommand, "--backend", "threads|processes|spawn|mpi|gloo|nccl", options_.backend,
               "By default mpi under mpiexec, threads for thread-safe code, else processes")
        ->envname("SHARDCHECK_BACKEND");
    add_option(subcommand, "--device", "cpu|cuda", options_.device,
               "The ranks' device; by default cpu, unless the contract or nccl needs a GPU");
  }

  static void add_required_option(CLI::App* subcommand, const char* name, const char* value_name,
                                  auto& value, const char* description) {
    add_option(subcommand, name, value_name, value, description)->required();
  }

  void check_subcommand(const std::vector<std::string>& arguments) const {
    if (!arguments.empty() && !arguments[0].starts_with('-') &&
        !std::ranges::contains(subcommand_names_, arguments[0])) {
      throw std::invalid_argument(std::format("unknown command '{}'{}", arguments[0],
                                              format_suggestion(arguments[0], subcommand_names_)));
    }
  }

  CLI::App app_{"Checks sharded attention against an exact reference, on a simulated mesh.",
                "shardcheck"};
  std::vector<std::string_view> subcommand_names_;
  CommandLineOptions options_;
  Handler selected_handler_ = nullptr;
};

}  // namespace

int run_command(const std::vector<std::string>& arguments, const TargetLoader& loader,
                const ConfigureCheck& configure) {
  if (is_spawned_rank()) {
    serve_as_rank([&](const std::string& name) {
      // The rank function may refer to its target, and serve_as_rank does not return.
      static const CheckTargetPtr target = cli::find_target(name, loader);
      return target->make_rank_function();
    });
  }
  try {
    return CommandLineParser(loader, configure).run_subcommand(arguments);
  } catch (const std::exception& error) {
    const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
    if (is_coordinator()) {
      std::print(stderr, "shardcheck: {}\n",
                 torch_error != nullptr ? torch_error->what_without_backtrace() : error.what());
    }
    return cli::no_result;
  }
}

}  // namespace shardcheck
