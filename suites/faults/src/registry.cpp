#include "registry.h"

#include <memory>

namespace shardcheck {
namespace faults {

void FaultRegistry::add_attention(Implementation faulty, const std::string& fixed_by,
                                  const ExpectedResult& expected) {
  faulty.name = "fault/" + faulty.name;
  faulty.contract.thread_safe = true;
  faulty.contract.replicate_q = fixed_by == "decode";
  faults_.push_back({faulty.name, faulty.summary, kind_, fixed_by, expected.verdict, expected.cause,
                     make_check_target(faulty), faulty});
}

void FaultRegistry::add_layer(const std::string& name, const char* summary, Equivalence layer,
                              const ExpectedResult& expected) {
  const std::string fixed_by = std::exchange(layer.name, "fault/" + name);
  layer.summary = summary;
  faults_.push_back({layer.name, summary, kind_, fixed_by, expected.verdict, expected.cause,
                     make_check_target(layer), std::nullopt, layer});
}

ShardedQkv with_mutated_options(ShardedQkv qkv,
                                const std::function<void(AttentionOptions&)>& mutate) {
  AttentionOptions options = qkv.problem->get_options();
  mutate(options);
  qkv.problem = std::make_shared<Problem>(qkv.problem->get_shape(), std::move(options));
  return qkv;
}

void drop_lengths(AttentionOptions& options) {
  options.q = {};
  options.kv = Lengths();
}

std::vector<IndexMap> make_contiguous_maps(std::vector<IndexMap> maps, int64_t length) {
  int64_t next = 0;
  for (IndexMap& map : maps) {
    for (int64_t& token : map) {
      token = next < length ? next++ : padding_index;
    }
  }
  return maps;
}

}  // namespace faults

std::vector<Fault> list_faults() {
  faults::FaultRegistry registry;
  add_length_faults(registry);
  add_padding_faults(registry);
  add_head_faults(registry);
  add_mask_faults(registry);
  add_position_faults(registry);
  add_merge_faults(registry);
  add_gradient_faults(registry);
  add_memory_faults(registry);
  add_communication_faults(registry);
  add_layer_faults(registry);
  return registry.release_faults();
}

}  // namespace shardcheck
