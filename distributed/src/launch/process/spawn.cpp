#include "launch/common/call_result.h"
#include "launch/process/process_rank_pool.h"
#include "process_group/thread_generator.h"

#include <shardcheck/distributed/devices.h>

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <format>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace shardcheck {
namespace comm {
namespace {

/// Holds the descriptors of the channel, the parent's semaphore and the serialized `SpawnConfig`,
/// then the size of the latter.
constexpr const char* descriptors_variable = "SHARDCHECK_FRESH_RANK";

/// What a spawned program receives from its parent.
struct SpawnConfig {
  SpawnCommand command;
  bool pool_per_mesh = false;
};

void serialize(Archive& archive, SpawnConfig& config) {
  serialize_fields(archive, config.command, config.pool_per_mesh);
}

/// Returns an entry point that executes `config.command`, which reconnects in `serve_as_rank`.
ChildEntryPoint make_exec_entry_point(const SpawnConfig& config) {
  const std::string bytes = to_bytes(config);
  const auto memory = std::make_shared<SharedMemory>(bytes.size());
  std::memcpy(memory->data(), bytes.data(), bytes.size());
  return [arguments = config.command.arguments, memory, size = bytes.size()](
             const SharedObject<ChildChannel>& channel,
             const SharedObject<SharedSemaphore>& parent_semaphore) mutable {
    for (const int descriptor :
         {channel.get_descriptor(), parent_semaphore.get_descriptor(), memory->get_descriptor()}) {
      fcntl(descriptor, F_SETFD, 0);
    }
    std::string assignment =
        std::format("{}={} {} {} {}", descriptors_variable, channel.get_descriptor(),
                    parent_semaphore.get_descriptor(), memory->get_descriptor(), size);
    // Avoids setenv, whose lock another thread of the parent may have held at the fork.
    std::vector<char*> envp = {assignment.data()};
    for (char** variable = environ; *variable != nullptr; ++variable) {
      envp.push_back(*variable);
    }
    envp.push_back(nullptr);
    std::vector<char*> argv(arguments.size() + 1);
    std::ranges::transform(arguments, argv.begin(),
                           [](std::string& argument) { return argument.data(); });
    execvpe(argv[0], argv.data(), envp.data());
    dprintf(STDERR_FILENO, "shardcheck: cannot start %s: %s\n", argv[0], std::strerror(errno));
    constexpr int command_not_found_status = 127;
    _exit(command_not_found_status);
  };
}

/// Creates a pool that executes `config.command` once for each rank.
std::unique_ptr<RankPoolBase> create_exec_pool(SpawnConfig config) {
  config.command.use_fork_server = false;
  return create_process_pool({.entry_point = make_exec_entry_point(config),
                              .pool_per_mesh = config.pool_per_mesh,
                              .calls_exec = true});
}

/// Forwards runs to a fork server: a spawned program that owns a pool of forked ranks. A request is
/// the tasks of one run, or no tasks for a restart.
class ForkServerPool final : public RankPoolBase {
 public:
  explicit ForkServerPool(const SpawnConfig& config)
      : entry_point_(make_exec_entry_point(config)) {}
  /// Lets the server reap its ranks, which would otherwise be orphaned.
  ~ForkServerPool() override { restart(); }

  RunResult run_tasks(std::vector<RankTask> tasks) override {
    check_serializable(tasks);
    if (!server_ || !server_->is_alive()) {
      start_server();
    }
    if (std::optional<CallResult> result = call_server(std::move(tasks))) {
      return from_bytes<RunResult>(unwrap_result(std::move(*result)));
    }
    return {.outcome = RunStatus::died,
            .message = std::format("The fork server {}.", server_->format_exit_status()),
            .failure_kind = server_->get_failure_kind()};
  }

  void restart() override {
    if (server_) {
      call_server({});
    }
  }

 private:
  void start_server() {
    server_.emplace(entry_point_, ForkHooks(), semaphore_);
    const auto deadline = std::chrono::steady_clock::now() + child_startup_timeout;
    while (server_->is_starting()) {
      if (std::chrono::steady_clock::now() > deadline) {
        server_->kill();
      }
      semaphore_->wait_for(child_poll_interval);
    }
  }

  std::optional<CallResult> call_server(std::vector<RankTask> tasks) {
    // The server enforces the run's timeout.
    constexpr std::chrono::years no_timeout{100};
    server_->send_message(std::move(tasks), no_timeout);
    return server_->receive_message<CallResult>(no_timeout);
  }

  ChildEntryPoint entry_point_;
  SharedObject<SharedSemaphore> semaphore_;
  std::optional<ChildHandle> server_;
};

[[noreturn]] void run_fork_server(ChildConnection connection, RankPoolBase& pool) {
  while (true) {
    auto tasks = connection.receive_message<std::vector<RankTask>>();
    connection.send_message(capture_result([&] {
      if (tasks.empty()) {
        pool.restart();
        return std::string();
      }
      return to_bytes(pool.run_tasks(std::move(tasks)));
    }));
    connection.notify_parent();
  }
}

}  // namespace

std::unique_ptr<RankPool> create_spawn_pool(SpawnCommand command, bool pool_per_mesh) {
  if (command.arguments.empty()) {
    throw std::invalid_argument("SpawnCommand::arguments must name a program, got an empty list");
  }
  SpawnConfig config = {std::move(command), pool_per_mesh};
  if (config.command.use_fork_server) {
    return std::make_unique<ForkServerPool>(config);
  }
  return create_exec_pool(std::move(config));
}

}  // namespace comm

bool is_spawned_rank() {
  static const bool is_spawned = std::getenv(comm::descriptors_variable) != nullptr;
  return is_spawned;
}

void serve_as_rank(const std::function<RankFunction(const std::string& setup)>& make_function,
                   const ForkHooks& fork_hooks) {
  using namespace comm;
  if (!is_spawned_rank()) {
    throw std::logic_error("serve_as_rank must be called in a process that a SpawnCommand started");
  }
  int channel_descriptor = -1;
  int semaphore_descriptor = -1;
  int config_descriptor = -1;
  size_t config_size = 0;
  std::istringstream(std::getenv(descriptors_variable)) >> channel_descriptor >>
      semaphore_descriptor >> config_descriptor >> config_size;
  // Programs that a rank starts must not inherit the variable.
  unsetenv(descriptors_variable);
  const SharedObject<ChildChannel> channel(channel_descriptor);
  const SharedObject<SharedSemaphore> parent_semaphore(semaphore_descriptor);
  const SharedMemory memory(config_size, config_descriptor);
  const auto config =
      from_bytes<SpawnConfig>({static_cast<const char*>(memory.data()), config_size});
  configure_child_process();
  enable_thread_generators();
  const ChildEntryPoint entry_point =
      make_fork_entry_point([&] { return make_function(config.command.setup); });
  if (config.command.use_fork_server) {
    // If the program's startup initialized CUDA, its forks could not use a GPU.
    const auto pool = is_cuda_initialized()
                          ? create_exec_pool(config)
                          : create_process_pool({entry_point, fork_hooks, config.pool_per_mesh});
    run_fork_server({*channel, *parent_semaphore}, *pool);
  }
  entry_point(channel, parent_semaphore);
  std::unreachable();
}

}  // namespace shardcheck
