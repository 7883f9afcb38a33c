#include <shardcheck/calibration/soak.h>

#include <shardcheck/calibration/rounding_variants.h>
#include <shardcheck/internal/compare_recordings.h>
#include <shardcheck/serialization.h>
#include <shardcheck/sweep.h>

#include <format>
#include <random>

namespace shardcheck::calibration {
namespace {

/// Generates the same random sequence with every standard library.
class PortableRandom {
 public:
  explicit PortableRandom(uint64_t seed) : engine_(seed) {}

  uint64_t next_bits() { return engine_(); }
  int64_t next_int(int64_t bound) { return static_cast<int64_t>(next_bits() % bound); }
  bool is_one_in(int64_t n) { return next_int(n) == 0; }
  template <typename T>
  T choose_one(std::initializer_list<T> options) {
    return options.begin()[next_int(std::ssize(options))];
  }

 private:
  std::mt19937_64 engine_;
};

Rope generate_stress_rope(PortableRandom& random, int64_t head_dim) {
  Rope rope = {.pairing = random.choose_one({RopePairing::half, RopePairing::interleaved}),
               .theta = random.choose_one({1e4, 1e6}),
               .offset = random.choose_one({0, 0, -40, 1000, 131'000, 1'000'000})};
  rope.rotary_dim = head_dim % 4 == 0 && random.is_one_in(4) ? head_dim / 2 : 0;
  rope.scaling = random.choose_one({RopeScaling::none, RopeScaling::none, RopeScaling::linear,
                                    RopeScaling::yarn, RopeScaling::llama3});
  rope.factor = rope.scaling == RopeScaling::none ? 1 : random.choose_one({4, 40});
  return rope;
}

void add_score_options(PortableRandom& random, Case& c) {
  c.mask = {.causal = random.is_one_in(2), .align = MaskAlignment::bottom_right};
  c.mask.window[0] = random.is_one_in(6) ? random.next_int(c.seq_lens[0]) : -1;
  if (random.is_one_in(4)) {
    c.scale = random.choose_one({1.0, 0.3, 0.01, 1e-4});
  }
  if (random.is_one_in(6)) {
    c.softcap = random.choose_one({0.5, 5.0, 50.0});
  }
  c.key_mask = random.is_one_in(8) ? "random" : "";
  c.bias = random.is_one_in(8) ? "random:1h1k" : "";
  c.alibi = random.is_one_in(6) ? "standard" : "";
  c.sinks = random.is_one_in(6) ? "random" : "";
  if (c.head_dim % 2 == 0 && random.is_one_in(2)) {
    c.rope = generate_stress_rope(random, c.head_dim);
  }
}

Case generate_stress_case(PortableRandom& random) {
  const int64_t max_seq_len =
      random.is_one_in(100) ? 2048 : random.choose_one({4, 16, 16, 70, 70, 70, 150, 400});
  Case c = {
      .seq_lens = {1 + random.next_int(max_seq_len)},
      .mesh = random.choose_one({1, 2, 3, 4, 8, 8, 16, 32}),
      .partition = random.choose_one({Partition::balanced, Partition::zigzag, Partition::striped}),
      .dtype =
          random.choose_one({at::kBFloat16, at::kBFloat16, at::kHalf, at::kFloat, at::kDouble}),
      .kv_heads = max_seq_len > 100 ? 1 : random.choose_one({1, 2}),
      .head_dim = random.choose_one({1, 2, 3, 4, 8, 16, 32, 64, 128}),
      .backward = !random.is_one_in(5),
      .seed = random.next_bits() >> 32};
  c.heads = c.kv_heads * (max_seq_len > 400 ? 1 : random.choose_one({1, 1, 2, 8}));
  c.v_head_dim = random.is_one_in(5) ? random.choose_one({1, 8, 64}) : 0;
  if (random.is_one_in(5)) {
    c.kv_lens = {1 + random.next_int(random.choose_one({2, 30, 600}))};
  }
  add_score_options(random, c);
  return c;
}

/// Generates, in random order, the quick sweep of every feature and an equal number of cases that
/// stress the error bound: head_dim from 1, large scales, large positions and long reductions.
std::vector<Case> generate_soak_cases(uint64_t seed) {
  PortableRandom random(seed);
  std::vector<Case> cases = generate_sweep(everything(), Sweep::quick, seed);
  for (Case& c : cases) {
    c.then.clear();
    c.seed = random.next_bits() >> 32;
  }
  for (size_t count = cases.size(); count > 0; --count) {
    cases.push_back(generate_stress_case(random));
  }
  for (size_t n = cases.size(); n > 1; --n) {
    std::swap(cases[n - 1], cases[random.next_int(n)]);
  }
  return cases;
}

double count_pairs(const ShardingPlan& plan) {
  const AttentionShape& shape = plan.problem.get_shape();
  return 1.0 * shape.batch * shape.heads * shape.q_rows * shape.kv_rows;
}

SoakRun run_variant(const RoundingVariant& variant, const ShardingPlan& plan,
                    const GlobalInputs& inputs, bool use_declared_precision, bool compute_ratios) {
  const AttentionResult reference = compute_reference(plan, inputs);
  const Contract contract = {
      .precision = use_declared_precision ? get_declared_precision(variant, plan) : Precision()};
  const std::vector<Output> outputs = split_output(plan, compute_attention(variant, plan, inputs));
  SoakRun run = {.description = std::format("{} {} {}: {}", variant.name,
                                            use_declared_precision ? "declared" : "universal",
                                            inputs.name, to_text(plan.case_))};
  if (const auto mismatch = compare_outputs(plan, contract, inputs, reference, outputs)) {
    run.mismatch_message = mismatch->message;
  }
  if (compute_ratios) {
    run.error_ratios = compute_error_ratios(plan, contract, inputs, reference, outputs);
  }
  return run;
}

}  // namespace

void run_soak(const SoakOptions& options, const std::function<void(const SoakRun&)>& on_result) {
  PortableRandom random(options.seed);
  const std::vector<RoundingVariant> variants = list_variants();
  const std::vector<std::string> stress_names = list_stress_input_names();
  for (int64_t remaining_runs = options.run_count; remaining_runs > 0;) {
    for (const Case& c : generate_soak_cases(random.next_bits())) {
      const ShardingPlan plan = make_plan(c);
      if (remaining_runs == 0 || count_pairs(plan) > options.max_pair_count ||
          !supports_plan({}, plan)) {
        continue;
      }
      std::vector<std::string> names = list_input_names(plan, {});
      std::erase_if(names, [](const auto& name) {
        return name.starts_with("census-") && name != "census-1";
      });
      names.push_back("normal");
      names.push_back(stress_names[random.next_int(std::ssize(stress_names))]);
      for (size_t n = 0; n < names.size() && remaining_runs > 0; ++n, --remaining_runs) {
        const RoundingVariant* variant = nullptr;
        while (variant == nullptr || !supports_plan(*variant, plan)) {
          variant = &variants[random.next_int(std::ssize(variants))];
        }
        const GlobalInputs inputs = make_soak_inputs(plan, names[n]);
        on_result(run_variant(*variant, plan, inputs, random.is_one_in(2), options.compute_ratios));
      }
    }
  }
}

}  // namespace shardcheck::calibration
