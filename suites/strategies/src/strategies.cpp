#include <shardcheck/internal/join.h>
#include <shardcheck/strategies.h>
#include <shardcheck/strategies/all_gather.h>
#include <shardcheck/strategies/decode.h>
#include <shardcheck/strategies/hybrid.h>
#include <shardcheck/strategies/ring.h>
#include <shardcheck/strategies/ulysses.h>
#include <shardcheck/strategies/ulysses_padded.h>

#include <format>
#include <stdexcept>

namespace shardcheck {

std::vector<Implementation> list_builtin_strategies() {
  Contract general = everything();
  general.thread_safe = true;

  Contract ring = general;
  ring.precision = fp32_sums;

  Contract hybrid = general;
  hybrid.mesh_axes = {"ring", "ulysses"};

  Contract decode = ring;
  decode.replicate_q = true;
  decode.backward = false;
  decode.streams = false;
  decode.replicated_streams = false;

  return {
      {"ulysses", strategies::Ulysses(), general,
       "reshards from tokens to heads with an uneven all-to-all"},
      {"ulysses-padded", strategies::UlyssesPadded(), general,
       "Ulysses on equal shards: pads, masks the padding and trims the output"},
      {"ring", strategies::Ring(), ring,
       "circulates KV blocks through the ranks and merges partial results by LSE"},
      {"all-gather", strategies::AllGather(), general, "all-gathers K and V on every rank"},
      {"hybrid", strategies::Hybrid(), hybrid,
       "Ulysses along one mesh axis and ring attention along the other"},
      {"decode", strategies::Decode(), decode,
       "replicated queries over a sharded KV cache, forward only"},
  };
}

Implementation builtin_strategy(std::string_view name) {
  std::vector<std::string> names;
  for (const Implementation& strategy : list_builtin_strategies()) {
    if (strategy.name == name) {
      return strategy;
    }
    names.push_back(strategy.name);
  }
  throw std::invalid_argument(
      std::format("strategy name must be one of {}, got '{}'", join(names, ", "), name));
}

}  // namespace shardcheck
