#include "process_group/thread_generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <mutex>

// LibTorch has one default generator per process, and no hook to replace it. Swapping its state at
// each time slice would fail when two meshes run concurrently. Instead, both of its uses are
// redirected per thread: random ops in the dispatcher, and seeding in its virtual functions.
namespace shardcheck::comm {
namespace {

thread_local at::Generator* thread_generator = nullptr;

class ThreadLocalGenerator final : public at::CPUGeneratorImpl {
 public:
  void set_current_seed(uint64_t seed) override {
    get_override() ? get_override()->set_current_seed(seed)
                   : CPUGeneratorImpl::set_current_seed(seed);
  }
  uint64_t current_seed() const override {
    return get_override() ? get_override()->current_seed() : CPUGeneratorImpl::current_seed();
  }
  uint64_t seed() override {
    return get_override() ? get_override()->seed() : CPUGeneratorImpl::seed();
  }
  void set_state(const c10::TensorImpl& state) override {
    get_override() ? get_override()->set_state(state) : CPUGeneratorImpl::set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return get_override() ? get_override()->get_state() : CPUGeneratorImpl::get_state();
  }

 private:
  static c10::GeneratorImpl* get_override() {
    return thread_generator ? thread_generator->unsafeGetGeneratorImpl() : nullptr;
  }
};

/// Replaces the vtable pointer of the default generator, because Python already references that
/// object. In the Itanium ABI it is the first word, and the subclass adds no data members.
void intercept_seeding() {
  static_assert(sizeof(ThreadLocalGenerator) == sizeof(at::CPUGeneratorImpl));
  at::Generator default_generator = at::detail::getDefaultCPUGenerator();
  const auto prototype = c10::make_intrusive<ThreadLocalGenerator>();
  const std::lock_guard lock(default_generator.mutex());
  std::memcpy(static_cast<void*>(default_generator.unsafeGetGeneratorImpl()),
              static_cast<const void*>(prototype.get()), sizeof(void*));
}

/// Returns the position of the generator argument from the end: 1 for the last, 0 if there is none.
size_t find_generator_position(const c10::FunctionSchema& schema) {
  const auto& arguments = schema.arguments();
  return arguments.end() - std::ranges::find_if(arguments, [](const c10::Argument& argument) {
           const auto* optional = argument.type()->castRaw<c10::OptionalType>();
           return optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
         });
}

void redispatch_with_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                               torch::jit::Stack* stack) {
  if (thread_generator != nullptr && keys.highestBackendKey() == c10::BackendComponent::CPUBit) {
    c10::IValue& argument = *(stack->end() - find_generator_position(op.schema()));
    if (argument.isNone() || !argument.toGenerator().defined() ||
        argument.toGenerator() == at::detail::getDefaultCPUGenerator()) {
      argument = *thread_generator;
    }
  }
  const c10::DispatchKeySet remaining_keys(c10::DispatchKeySet::FULL_AFTER,
                                           c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & remaining_keys, stack);
}

/// Registers on BackendSelect, the only key that every call passes and that costs other ops
/// nothing. Factories such as `rand` already have a kernel there, and call an intercepted op.
void intercept_random_ops() {
  constexpr auto key = c10::DispatchKey::BackendSelect;
  // Never destroyed: ranks may still run random ops while the process exits.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && find_generator_position(op->schema()) > 0 &&
        !op->hasKernelForDispatchKey(key)) {
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<redispatch_with_generator>());
    }
  }
}

}  // namespace

void enable_thread_generators() {
  static std::once_flag once;
  std::call_once(once, [] {
    intercept_seeding();
    intercept_random_ops();
  });
}

void set_thread_generator(at::Generator* generator) {
  thread_generator = generator;
}

}  // namespace shardcheck::comm
