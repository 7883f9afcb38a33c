#pragma once

#include <shardcheck/faults.h>
#include <shardcheck/strategies/all_gather.h>
#include <shardcheck/strategies/decode.h>
#include <shardcheck/strategies/hybrid.h>
#include <shardcheck/strategies/ring.h>
#include <shardcheck/strategies/ulysses.h>
#include <shardcheck/strategies/ulysses_padded.h>

#include <functional>
#include <string>
#include <utility>
#include <vector>

// Each fault is a subclass of a built-in strategy or layer that overrides one step.

namespace shardcheck::faults {

using namespace strategies;

/// The expected result of checking a fault.
struct ExpectedResult {
  Verdict verdict = Verdict::wrong;
  std::string cause;
};

/// Collects faults. Each `name` omits the "fault/" prefix.
class FaultRegistry {
 public:
  /// Sets `Fault::kind` for subsequently added faults.
  void set_kind(std::string kind) { kind_ = std::move(kind); }

  /// Adds an attention fault. `Faulty` derives from a built-in strategy. Sets
  /// `contract.thread_safe`, and `contract.replicate_q` for `Decode`.
  template <class Faulty>
  void add(const char* name, const char* summary, const ExpectedResult& expected,
           const Contract& contract = {}) {
    add_attention({name, Faulty(), contract, summary}, get_strategy_name(Faulty()), expected);
  }

  /// Adds a layer fault. `layer.name` is the built-in layer without the bug.
  void add_layer(const std::string& name, const char* summary, Equivalence layer,
                 const ExpectedResult& expected);

  std::vector<Fault> release_faults() { return std::move(faults_); }

 private:
  static std::string get_strategy_name(const Ulysses& /*base*/) { return "ulysses"; }
  static std::string get_strategy_name(const UlyssesPadded& /*base*/) { return "ulysses-padded"; }
  static std::string get_strategy_name(const Ring& /*base*/) { return "ring"; }
  static std::string get_strategy_name(const AllGather& /*base*/) { return "all-gather"; }
  static std::string get_strategy_name(const Hybrid& /*base*/) { return "hybrid"; }
  static std::string get_strategy_name(const Decode& /*base*/) { return "decode"; }

  void add_attention(Implementation faulty, const std::string& fixed_by,
                     const ExpectedResult& expected);

  std::string kind_;
  std::vector<Fault> faults_;
};

/// Returns `qkv` with `mutate` applied to a copy of its attention options.
ShardedQkv with_mutated_options(ShardedQkv qkv,
                                const std::function<void(AttentionOptions&)>& mutate);

/// The strategy `Base`, with `mutate` applied to its attention options.
template <class Base, void (*mutate)(AttentionOptions&)>
struct WithMutatedOptions : Base {
  ShardedQkv load(const Shard& x) override { return with_mutated_options(Base::load(x), mutate); }
};

/// Clears the sequence lengths, so that padding counts as valid and a packed batch as one sequence.
void drop_lengths(AttentionOptions& options);

/// Renumbers `maps` as a contiguous partition of `length` tokens. Excess entries become padding.
std::vector<IndexMap> make_contiguous_maps(std::vector<IndexMap> maps, int64_t length);

void add_length_faults(FaultRegistry& registry);
void add_padding_faults(FaultRegistry& registry);
void add_head_faults(FaultRegistry& registry);
void add_mask_faults(FaultRegistry& registry);
void add_position_faults(FaultRegistry& registry);
void add_merge_faults(FaultRegistry& registry);
void add_gradient_faults(FaultRegistry& registry);
void add_memory_faults(FaultRegistry& registry);
void add_communication_faults(FaultRegistry& registry);
void add_layer_faults(FaultRegistry& registry);

}  // namespace shardcheck::faults
