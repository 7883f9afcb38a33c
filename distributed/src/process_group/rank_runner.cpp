#include "process_group/rank_runner.h"

#include "cuda/device_query.h"
#include "process_group/simulated_backend.h"
#include "process_group/thread_generator.h"

#include <shardcheck/internal/rank_warnings.h>
#include <shardcheck/internal/skip_kinds.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/AutogradState.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <cxxabi.h>

#include <algorithm>
#include <exception>
#include <format>
#include <mutex>
#include <ranges>

// at::set_num_threads changes the thread count of every thread. These functions are thread-local,
// and exist if LibTorch was built with OpenMP and MKL.
extern "C" {
[[gnu::weak]] void omp_set_num_threads(int);
[[gnu::weak]] int MKL_Set_Num_Threads_Local(int);
}

namespace shardcheck {
namespace comm {
namespace {

constexpr auto backend_type = c10d::ProcessGroup::BackendType::CUSTOM;

thread_local const Rank* running_rank = nullptr;

/// LibTorch's TF32 flags are process-wide: the first rank saves them, and the last restores them.
struct SavedTf32Flags {
  std::mutex mutex;
  int rank_count = 0;
  bool allow_matmul = false;
  bool allow_convolution = false;
} saved_tf32;

bool is_tf32_enabled(at::Float32Op op) {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, op) ==
         at::Float32Precision::TF32;
}

void set_tf32_flags(bool allow_matmul, bool allow_convolution) {
  at::globalContext().setAllowTF32CuBLAS(allow_matmul);
  at::globalContext().setAllowTF32CuDNN(allow_convolution);
}

/// Returns the device of `type` for `rank`. Devices are assigned round-robin.
c10::Device select_rank_device(c10::DeviceType type, int rank) {
  if (type == c10::kCPU) {
    return c10::kCPU;
  }
  // The GPU requirements may have been checked in another process, so load the kernels here too.
  if (const auto load_error = type == c10::kCUDA ? load_cuda_kernels() : std::nullopt) {
    TORCH_CHECK(false, "This rank ", *load_error, ".");
  }
  const int device_count = c10::impl::VirtualGuardImpl(type).deviceCount();
  TORCH_CHECK(device_count > 0, "LibTorch found no ", type, " device in this process.");
  return {type, static_cast<c10::DeviceIndex>(rank % device_count)};
}

/// Returns a new stream on `device`, or std::nullopt for the CPU.
std::optional<c10::Stream> create_stream(c10::Device device) {
  if (device.is_cpu()) {
    return std::nullopt;
  }
  at::globalContext().lazyInitDevice(device.type());
  return c10::impl::VirtualGuardImpl(device.type()).getNewStream(device);
}

/// RAII guard for a rank on an accelerator: makes `stream` current, seeds the device's default
/// generator with `seed` and applies `allow_tf32`.
class RankDeviceGuard {
 public:
  RankDeviceGuard(c10::Stream stream, uint64_t seed, bool allow_tf32) : guard_(stream) {
    at::Generator generator = at::globalContext().defaultGenerator(stream.device());
    const std::scoped_lock lock(saved_tf32.mutex, generator.mutex());
    generator.set_current_seed(seed);
    if (saved_tf32.rank_count++ == 0) {
      saved_tf32.allow_matmul = is_tf32_enabled(at::Float32Op::MATMUL);
      saved_tf32.allow_convolution = is_tf32_enabled(at::Float32Op::CONV);
      set_tf32_flags(allow_tf32, allow_tf32);
    }
  }

  ~RankDeviceGuard() {
    const std::lock_guard lock(saved_tf32.mutex);
    if (--saved_tf32.rank_count == 0) {
      set_tf32_flags(saved_tf32.allow_matmul, saved_tf32.allow_convolution);
    }
  }

  RankDeviceGuard(const RankDeviceGuard&) = delete;
  RankDeviceGuard& operator=(const RankDeviceGuard&) = delete;

 private:
  c10::StreamGuard guard_;
};

void use_one_compute_thread() {
  // LibTorch initializes a thread's count on first use, which would overwrite the values below.
  at::internal::lazy_init_num_threads();
  if (omp_set_num_threads != nullptr) {
    omp_set_num_threads(1);
  }
  if (MKL_Set_Num_Threads_Local != nullptr) {
    MKL_Set_Num_Threads_Local(1);
  }
}

ProcessGroupPtr make_group(const c10::intrusive_ptr<SimulatedBackend>& backend) {
  auto group = c10::make_intrusive<c10d::ProcessGroup>(c10::make_intrusive<c10d::HashStore>(),
                                                       backend->getRank(), backend->getSize());
  group->setDefaultBackend(backend_type);
  group->setBackend(c10::kCPU, backend_type, backend);
  group->setBackend(backend->get_endpoint()->get_device_type(), backend_type, backend);
  backend->register_group(group);
  return group;
}

ProcessGroupPtr make_group(const std::shared_ptr<Endpoint>& endpoint, GroupKey key) {
  const int member = std::ranges::find(key.members, endpoint->get_rank()) - key.members.begin();
  return make_group(c10::make_intrusive<SimulatedBackend>(
      endpoint,
      std::make_shared<const JoinGroupRequest>(JoinGroupRequest{std::move(key), member})));
}

SimulatedBackend& get_simulated_backend(const Rank& rank) {
  return dynamic_cast<SimulatedBackend&>(*rank.group->getDefaultBackend());
}

/// Returns a distinct seed per rank, as separate processes would have. The odd multiplier keeps
/// seeds distinct in the low 32 bits, the only ones that the CPU generator uses.
uint64_t compute_rank_seed(const RankTask& task) {
  return task.options.seed * 0x9e3779b97f4a7c15 + task.rank + 1;
}

FinishRequest make_exception_result(int rank, std::string_view message) {
  return {.status = RunStatus::threw, .message = std::format("Rank {} threw: {}", rank, message)};
}

}  // namespace

RankRunner::RankRunner(const RankFunction& function, RankConnection& connection,
                       std::shared_ptr<NativeGroupCache> native_groups)
    : function_(function),
      endpoint_(std::make_shared<Endpoint>(connection, std::move(native_groups))),
      generator_(at::detail::createCPUGenerator()) {
  use_one_compute_thread();
  set_thread_generator(&generator_);
  // Backward must run on this thread: ranks would block each other on autograd's shared workers.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

RankRunner::~RankRunner() {
  set_thread_generator(nullptr);
}

RankRunner::MeshContext& RankRunner::get_mesh_context(const RankTask& task) {
  const c10::DeviceType type = task.options.device;
  const auto cached = std::ranges::find_if(contexts_, [&](const MeshContext& context) {
    return context.mesh == task.mesh && context.rank.device.type() == type;
  });
  if (cached != contexts_.end()) {
    return *cached;
  }
  const NativeGroupCache* native_groups = endpoint_->get_native_groups();
  Rank rank = {.device = native_groups != nullptr && native_groups->get_device().type() == type
                             ? native_groups->get_device()
                             : select_rank_device(type, task.rank)};
  // LibTorch allocates streams from a small pool, so a rank reuses one stream per device.
  const auto same_device =
      std::ranges::find(contexts_, rank.device, [](auto& context) { return context.rank.device; });
  const auto stream =
      same_device == contexts_.end() ? create_stream(rank.device) : same_device->stream;
  const c10::OptionalStreamGuard stream_guard(stream);
  auto all_ranks = std::views::iota(0, task.mesh.size()) | std::ranges::to<std::vector>();
  rank.group = make_group(endpoint_, {"world", std::move(all_ranks)});
  for (const MeshAxis& axis : task.mesh.axes) {
    if (!axis.name.empty()) {
      rank.axes[axis.name] =
          make_group(endpoint_, {axis.name, task.mesh.get_axis_ranks(axis.name, task.rank)});
    }
  }
  return contexts_.emplace_back(task.mesh, std::move(rank), stream);
}

FinishRequest RankRunner::call_rank_function(const RankTask& task) {
  try {
    if (NativeGroupCache* native_groups = endpoint_->get_native_groups()) {
      native_groups->wait_pending_work();
    }
    MeshContext& context = get_mesh_context(task);
    context.rank.global_rank = task.rank + task.options.first_rank;
    running_rank = &context.rank;
    if (!context.stream) {
      return {.result = function_(context.rank, task.payload)};
    }
    const RankDeviceGuard device_guard(*context.stream, compute_rank_seed(task),
                                       task.options.allow_tf32);
    Payload result = function_(context.rank, task.payload);
    move_to_cpu(result.tensors);
    // Attribute an asynchronous kernel error to the run that launched the kernel.
    context.stream->synchronize();
    return {.result = std::move(result)};
  } catch (const SkipRun& skip) {
    return {.status = RunStatus::skipped,
            .message = skip.what(),
            .failure_kind = unmet_requirement_kind};
  } catch (const c10::Error& error) {
    return make_exception_result(task.rank, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return make_exception_result(task.rank, error.what());
  } catch (const abi::__forced_unwind&) {
    throw;  // Thread cancellation: suppressing it would abort the process.
  } catch (...) {
    return make_exception_result(task.rank, "an exception that is not a std::exception");
  }
}

void RankRunner::run_task(const RankTask& task) {
  generator_.set_current_seed(compute_rank_seed(task));
  c10::GradMode::set_enabled(true);
  endpoint_->begin_run(task);
  endpoint_->end_run(call_rank_function(task));
  running_rank = nullptr;
}

Endpoint& get_endpoint(const Rank& rank) {
  return *get_simulated_backend(rank).get_endpoint();
}

const Rank* get_current_rank() {
  return running_rank;
}

}  // namespace comm

void add_warning(const Rank& rank, std::string_view text) {
  comm::get_endpoint(rank).add_warning(text);
}

ProcessGroupPtr new_group(const Rank& rank, const std::vector<int>& global_ranks) {
  comm::SimulatedBackend& parent = comm::get_simulated_backend(rank);
  std::vector<int> members = global_ranks;
  for (int& member : members) {
    member -= parent.get_endpoint()->get_first_rank();
  }
  const auto backend = parent.create_subgroup(members);
  return backend ? comm::make_group(backend) : nullptr;
}

}  // namespace shardcheck
