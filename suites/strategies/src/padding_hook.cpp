#include <shardcheck/strategies/padding_hook.h>

#include <ATen/ops/ones.h>
#include <c10/core/WrapDimMinimal.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <format>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace shardcheck::strategies {
namespace {

/// The shard sizes of one sequence, before each shard is padded to the largest.
struct SequenceShards {
  SplitSizes sizes;
  at::Device device = at::kCPU;

  int64_t get_length() const { return c10::sum_integers(sizes); }
  int64_t get_max_size() const { return std::ranges::max(sizes); }
  int64_t get_padded_length() const { return get_max_size() * std::ssize(sizes); }
  int64_t get_offset(int rank) const { return std::reduce(sizes.begin(), sizes.begin() + rank); }
};

using ShardsBySequence = std::map<std::string, SequenceShards>;

template <class... Args>
[[noreturn]] void throw_plan_error(std::format_string<Args...> format, Args&&... args) {
  throw std::invalid_argument("padding hook: " + std::format(format, std::forward<Args>(args)...));
}

bool has_tensor(const NamedTensors& tensors, const TokenAxis& spec) {
  const auto it = tensors.find(spec.tensor);
  return it != tensors.end() && it->second.defined();
}

bool is_mask(const TokenAxis& spec) {
  return spec.fill == Fill::hidden || spec.fill == Fill::visible;
}

int64_t resolve_axis(const at::Tensor& x, const TokenAxis& spec) {
  if (spec.axis < -x.dim() || spec.axis >= x.dim()) {
    throw_plan_error("axis of '{}' must be in [{}, {}], got {}", spec.tensor, -x.dim(), x.dim() - 1,
                     spec.axis);
  }
  return c10::maybe_wrap_dim(spec.axis, x.dim());
}

void check_axis_size(const at::Tensor& x, const TokenAxis& spec, int64_t expected_size) {
  if (const int64_t size = x.size(resolve_axis(x, spec)); size != expected_size) {
    throw_plan_error("'{}' must have size {} on axis {} (sequence '{}'), got {}", spec.tensor,
                     expected_size, spec.axis, spec.sequence, size);
  }
}

/// Splits like torch.chunk, so all padding follows the last token: 9 over 4 gives 3, 3, 3, 0.
SplitSizes make_chunk_sizes(int64_t length, int world_size) {
  const int64_t chunk_size = (length + world_size - 1) / world_size;
  SplitSizes sizes(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    sizes[rank] = std::clamp<int64_t>(length - rank * chunk_size, 0, chunk_size);
  }
  return sizes;
}

/// Takes each sequence's length from its first non-mask input, because masks may broadcast.
ShardsBySequence find_sequences(const PaddingPlan& plan, const NamedTensors& inputs,
                                int world_size) {
  ShardsBySequence sequences;
  for (const TokenAxis& spec : plan.inputs) {
    if (is_mask(spec)) {
      continue;
    }
    if (!has_tensor(inputs, spec)) {
      throw_plan_error("inputs must contain '{}'", spec.tensor);
    }
    const at::Tensor& x = inputs.at(spec.tensor);
    const auto it = plan.shard_sizes.find(spec.sequence);
    const bool is_presharded = it != plan.shard_sizes.end();
    if (is_presharded ? std::ssize(it->second) != world_size : spec.held == Held::shard) {
      throw_plan_error("shard_sizes must have {} sizes for sequence '{}', got {}", world_size,
                       spec.sequence, is_presharded ? it->second.size() : 0);
    }
    SplitSizes sizes =
        is_presharded ? it->second : make_chunk_sizes(x.size(resolve_axis(x, spec)), world_size);
    sequences.try_emplace(spec.sequence, SequenceShards{std::move(sizes), x.device()});
  }
  return sequences;
}

const SequenceShards& get_sequence_shards(const ShardsBySequence& sequences,
                                          const TokenAxis& spec) {
  if (!sequences.contains(spec.sequence)) {
    throw_plan_error("sequence '{}' of '{}' must have a non-mask input that defines its length",
                     spec.sequence, spec.tensor);
  }
  return sequences.at(spec.sequence);
}

double get_fill_value(Fill fill, const at::Tensor& x) {
  switch (fill) {
    case Fill::one:
      return 1;
    case Fill::no_token:
      return -1;
    case Fill::hidden:
      return x.is_floating_point() ? -std::numeric_limits<double>::infinity() : 0;
    case Fill::visible:
      return x.is_floating_point() ? 0 : 1;
    case Fill::zero:
      break;
  }
  return 0;
}

int64_t get_input_size(const TokenAxis& spec, const SequenceShards& shards, int rank) {
  return spec.held == Held::shard ? shards.sizes[rank] : shards.get_length();
}

at::Tensor pad_input(const at::Tensor& x, const TokenAxis& spec, const SequenceShards& shards,
                     int rank) {
  check_axis_size(x, spec, get_input_size(spec, shards, rank));
  const int64_t axis = resolve_axis(x, spec);
  const double fill = get_fill_value(spec.fill, x);
  if (spec.held == Held::shard) {
    return pad_to_size(x, axis, shards.get_max_size(), fill);
  }
  if (spec.held == Held::split) {
    return pad_to_size(x.narrow(axis, shards.get_offset(rank), shards.sizes[rank]), axis,
                       shards.get_max_size(), fill);
  }
  if (shards.get_length() == shards.get_padded_length()) {
    return x;
  }
  at::DimVector shape(x.sizes());
  shape[axis] = shards.get_padded_length();
  return x.new_full(shape, fill).index_copy(axis, get_valid_indices(shards.sizes, x.device()), x);
}

/// Creates a boolean mask in which every token is attended to.
at::Tensor make_all_true_mask(const TokenAxis& spec, const SequenceShards& shards, int rank) {
  at::DimVector shape(spec.axis < 0 ? -spec.axis : spec.axis + 1, 1);
  shape[spec.axis < 0 ? 0 : spec.axis] = get_input_size(spec, shards, rank);
  return at::ones(shape, at::device(shards.device).dtype(at::kBool));
}

void pad_inputs(std::vector<TokenAxis> specs, const ShardsBySequence& sequences, int rank,
                NamedTensors& inputs) {
  // Pad key axes last, so that padding keys are masked for padding queries too.
  std::ranges::stable_partition(specs, [](const auto& spec) { return spec.fill != Fill::hidden; });
  for (const TokenAxis& spec : specs) {
    const SequenceShards& shards = get_sequence_shards(sequences, spec);
    if (!has_tensor(inputs, spec)) {
      if (spec.fill != Fill::hidden || shards.get_length() == shards.get_padded_length()) {
        continue;
      }
      inputs[spec.tensor] = make_all_true_mask(spec, shards, rank);
    }
    at::Tensor& x = inputs.at(spec.tensor);
    const bool is_broadcast = spec.fill == Fill::visible && x.size(resolve_axis(x, spec)) == 1;
    if (!is_broadcast) {
      x = pad_input(x, spec, shards, rank);
    }
  }
}

at::Tensor trim_output(const at::Tensor& x, const TokenAxis& spec, const SequenceShards& shards,
                       const ProcessGroupPtr& group) {
  check_axis_size(x, spec,
                  spec.held == Held::whole ? shards.get_padded_length() : shards.get_max_size());
  const int64_t axis = resolve_axis(x, spec);
  if (spec.held == Held::whole) {
    return x.index_select(axis, get_valid_indices(shards.sizes, x.device()));
  }
  const at::Tensor local = x.narrow(axis, 0, shards.sizes[group->getRank()]);
  return spec.held == Held::split ? all_gather(local, group, {axis, shards.sizes}) : local;
}

}  // namespace

NamedTensors call_padded(const ModelFunction& model, const PaddingPlan& plan,
                         const ProcessGroupPtr& group, NamedTensors inputs) {
  const ShardsBySequence sequences = find_sequences(plan, inputs, group->getSize());
  pad_inputs(plan.inputs, sequences, group->getRank(), inputs);
  NamedTensors outputs = model(inputs);
  for (const TokenAxis& spec : plan.outputs) {
    if (!has_tensor(outputs, spec)) {
      throw_plan_error("the model's outputs must contain '{}'", spec.tensor);
    }
    at::Tensor& x = outputs.at(spec.tensor);
    x = trim_output(x, spec, get_sequence_shards(sequences, spec), group);
  }
  return outputs;
}

}  // namespace shardcheck::strategies
