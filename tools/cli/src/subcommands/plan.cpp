#include <shardcheck/distributed/reshape.h>
#include <shardcheck/internal/plan.h>
#include <shardcheck/placement_format.h>
#include <shardcheck/serialization.h>

#include "case_arguments.h"
#include "output.h"
#include "subcommands.h"

#include <algorithm>
#include <format>
#include <numeric>
#include <stdexcept>

namespace shardcheck::cli {
namespace {

/// Returns each rank's fraction of the unmasked query-key pairs.
std::vector<double> compute_work_fractions(const std::vector<int64_t>& pair_counts) {
  const double total = std::max(std::accumulate(pair_counts.begin(), pair_counts.end(), 0.0), 1.0);
  std::vector<double> fractions(pair_counts.size());
  std::ranges::transform(pair_counts, fractions.begin(),
                         [&](int64_t pairs) { return pairs / total; });
  return fractions;
}

/// Formats the sequence in up to 32 cells: '#' if `map` has all of a cell's tokens, '+' if it has
/// some, '.' if it has none.
std::string format_ownership(const IndexMap& map, int64_t token_count) {
  const int64_t cell_count = std::min<int64_t>(token_count, 32);
  std::vector<int64_t> owned_counts(cell_count);
  for (const int64_t token : map) {
    if (token != padding_index) {
      ++owned_counts[token * cell_count / token_count];
    }
  }
  const auto get_first_token = [&](int64_t cell) {
    return (cell * token_count + cell_count - 1) / cell_count;
  };
  std::string text;
  for (int64_t cell = 0; cell < cell_count; ++cell) {
    const bool is_full = owned_counts[cell] == get_first_token(cell + 1) - get_first_token(cell);
    text += is_full ? '#' : owned_counts[cell] > 0 ? '+' : '.';
  }
  return text;
}

void print_plan(const ShardingPlan& plan, const std::vector<double>& fractions) {
  const std::vector<std::string> shards = format_shards(plan);
  const bool show_keys = *plan.case_.replicate_q;
  const std::vector<IndexMap>& maps = (show_keys ? plan.kv : plan.q).ranks;
  const int64_t token_count =
      (show_keys ? plan.problem.get_kv_layout() : plan.problem.get_q_layout()).seq_len;
  const size_t rank_width = std::to_string(plan.get_world_size() - 1).size();
  for (int rank = 0; rank < plan.get_world_size(); ++rank) {
    print_output(std::format("rank {:<{}}  {}  {:5.1f}% of the work  {}\n", rank, rank_width,
                             format_ownership(maps[rank], token_count), 100 * fractions[rank],
                             shards[rank]));
  }
  const auto has_padding = [](const IndexMap& map) {
    return std::ranges::contains(map, padding_index);
  };
  print_output(std::format(
      "\nLoad imbalance: the busiest rank has {:.2f}x the mean unmasked work.{}\n",
      std::ranges::max(fractions) * plan.get_world_size(),
      std::ranges::any_of(plan.q.ranks, has_padding) ? " A dot among the tokens is shard padding."
                                                     : ""));
}

ExitStatus execute_plan_reshape(const CommandLineOptions& arguments, const Case& c) {
  if (c != Case{.mesh = c.mesh, .reshape = c.reshape} || c.reshape->from.empty() ||
      c.reshape->to.empty()) {
    throw std::invalid_argument(
        "reshape must have `from` and `to`, and the case no other key than `mesh`, as in "
        "reshape.from=6,4 reshape.to=24 'reshape.placement=shard(1)' mesh=2");
  }
  const Sharding from(c.reshape->from, parse_placement(c.reshape->placement), c.mesh);
  const std::vector<int64_t> shape = resolve_shape(from.shape(), c.reshape->to);
  const ReshapeResult result = reshaped(from, shape);
  std::optional<Sharding> to;
  if (result.placement) {
    to.emplace(shape, *result.placement, c.mesh);
  }

  if (arguments.json) {
    Json json = {{"from", from.shape()},
                 {"to", shape},
                 {"placement", to ? Json(to_text(to->placement())) : Json()},
                 {"reason", result.reason}};
    for (int rank = 0; rank < c.mesh.size(); ++rank) {
      json["ranks"].push_back({{"rank", rank},
                               {"from", from.local_shape(rank)},
                               {"to", to ? Json(to->local_shape(rank)) : Json()}});
    }
    print_json(json, -1);
    return all_passed;
  }
  print_output(std::format("{} as {} -> {}{}\n\n", from.shape(), to_text(from.placement()), shape,
                           to ? " as " + to_text(to->placement()) : ""));
  for (int rank = 0; rank < c.mesh.size(); ++rank) {
    const auto format_local_shard = [&](const Sharding& sharding) {
      return std::format("{} of shape {}", format_shard(sharding, rank),
                         sharding.local_shape(rank));
    };
    print_output(std::format("rank {}  {}{}\n", rank, format_local_shard(from),
                             to ? "  ->  " + format_local_shard(*to) : ""));
  }
  print_output(to ? "\nEach rank reshapes its local shard; no communication is needed.\n"
                  : std::format("\nNo placement avoids communication: {}.\n", result.reason));
  return all_passed;
}

}  // namespace

ExitStatus execute_plan(const CommandLineOptions& arguments) {
  const Case c = parse_single_case(arguments.case_);
  if (c.reshape) {
    return execute_plan_reshape(arguments, c);
  }
  const ShardingPlan plan = make_plan(c);
  const std::vector<int64_t> pair_counts = count_unmasked_pairs(plan);
  const std::vector<double> fractions = compute_work_fractions(pair_counts);
  if (!arguments.json) {
    print_output(to_text(c) + "\n\n");
    print_plan(plan, fractions);
    return all_passed;
  }
  Json json = {{"case", Json::parse(to_json(plan.case_))}};
  for (int rank = 0; rank < plan.get_world_size(); ++rank) {
    json["ranks"].push_back({{"rank", rank},
                             {"q_index", plan.q.ranks[rank]},
                             {"kv_index", plan.kv.ranks[rank]},
                             {"work", pair_counts[rank]},
                             {"work_share", fractions[rank]}});
  }
  print_json(json, -1);
  return all_passed;
}

}  // namespace shardcheck::cli
