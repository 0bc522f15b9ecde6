// Attention and the delta rule, over whole sequences that are cut into steps in different ways.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/sizes.h"
#include "ops/op_test.h"

namespace isobit::testing {
namespace {

struct Sequence {
  int prompt;
  int length;
};

struct Cut {
  int prompt_rows;  // in a span
  int generated_rows;
  bool together;  // all sequences in each step, or one after another
};

struct Mixer {
  int input_columns;
  int output_columns;
  std::function<void(const Step&, Matrix, Operand)> run;
  int window = 0;
  std::function<void(int position, float* input)> distort;
};

int pages_of(const Sequence& sequence) { return ceil_div(sequence.length, kPageTokens); }

int page_count(const std::vector<Sequence>& sequences) {
  return std::transform_reduce(sequences.begin(), sequences.end(), 0, std::plus(), pages_of);
}

StepLimits limits_of(const std::vector<Sequence>& sequences) {
  StepLimits limits{.spans = static_cast<int>(sequences.size())};
  for (const Sequence& sequence : sequences) {
    limits.rows += sequence.length;
    limits.context = std::max(limits.context, sequence.length);
  }
  return limits;
}

Floats inputs_of(const Mixer& mixer, int length, uint64_t seed) {
  Floats inputs = normal_values(size_t{1} * length * mixer.input_columns, seed, 1, 0.2F);
  for (int i = 0; mixer.distort && i < length; ++i) mixer.distort(i, &inputs[size_t{1} * i * mixer.input_columns]);
  return inputs;
}

// Points the entries of the page table that the span does not see at a page that nothing writes.
SpanPlan with_unseen_pages_poisoned(SpanPlan plan, int window, int32_t poisoned_page) {
  const int first_key = window > 0 ? std::max(0, plan.position + 1 - window) : 0;
  std::fill_n(plan.pages.begin(), first_key / kPageTokens, poisoned_page);
  std::fill(plan.pages.begin() + ceil_div(plan.position + plan.rows, kPageTokens), plan.pages.end(), poisoned_page);
  return plan;
}

// Returns the outputs of each sequence in turn. Sequence i has the slot i. The cache needs one page to spare.
Floats run_sequences(Rig& rig, const Mixer& mixer, const std::vector<Sequence>& sequences, Cut cut) {
  std::vector<int32_t> free_pages(page_count(sequences));
  std::iota(free_pages.begin(), free_pages.end(), 0);
  std::ranges::shuffle(free_pages, std::mt19937(cut.prompt_rows));
  std::vector<SpanPlan> progress;
  std::vector<Floats> inputs;
  for (const Sequence& sequence : sequences) {
    progress.push_back({.slot = static_cast<int>(progress.size())});
    progress.back().pages.assign(free_pages.end() - pages_of(sequence), free_pages.end());
    free_pages.resize(free_pages.size() - pages_of(sequence));
    inputs.push_back(inputs_of(mixer, sequence.length, inputs.size()));
  }

  const auto identity = rig.identity(mixer.output_columns);
  std::vector<Floats> outputs(sequences.size());
  while (true) {
    std::vector<SpanPlan> plans;
    for (SpanPlan& plan : progress) {
      const Sequence& sequence = sequences[plan.slot];
      if (plan.position == sequence.length || (!cut.together && !plans.empty())) continue;
      plan.generated = plan.position >= sequence.prompt;
      plan.rows = plan.generated ? std::min(cut.generated_rows, sequence.length - plan.position)
                                 : std::min(cut.prompt_rows, sequence.prompt - plan.position);
      plans.push_back(with_unseen_pages_poisoned(plan, mixer.window, page_count(sequences)));
      plan.position += plan.rows;
    }
    if (plans.empty()) break;
    std::ranges::stable_partition(plans, &SpanPlan::generated);

    Floats input;
    for (const SpanPlan& plan : plans) {
      const float* first = inputs[plan.slot].data() + int64_t{plan.position} * mixer.input_columns;
      input.insert(input.end(), first, first + int64_t{plan.rows} * mixer.input_columns);
    }
    const Step step = rig.step(plans);
    const Operand out = rig.operand(step.rows, *identity);
    mixer.run(step, rig.matrix(input, mixer.input_columns), out);
    const Floats output = rig.product(out, *identity);
    const float* next = output.data();
    for (const SpanPlan& plan : plans) {
      const float* first = std::exchange(next, next + int64_t{plan.rows} * mixer.output_columns);
      outputs[plan.slot].insert(outputs[plan.slot].end(), first, next);
    }
  }
  Floats all;
  for (const Floats& output : outputs) all.insert(all.end(), output.begin(), output.end());
  return all;
}

constexpr Cut kAlone{.prompt_rows = 1 << 20, .generated_rows = 1, .together = false};
const std::vector<Sequence> kShortSequences = {{1, 6}, {200, 204}, {61, 67}, {2, 3}, {128, 131}, {130, 132}};

struct AttentionCase {
  AttentionShape shape;
  int rope_pairs;
  bool has_norms;
  std::vector<Sequence> sequences = kShortSequences;
  double first_frequency = 1;
  std::function<void(int position, float* input)> distort;
};

Floats run_attention(Rig& rig, const AttentionCase& test, Cut cut) {
  const AttentionShape& shape = test.shape;
  std::vector<double> frequencies(test.rope_pairs);
  for (int j = 0; j < test.rope_pairs; ++j)
    frequencies[j] = test.first_frequency * std::pow(1e4, -1.0 * j / test.rope_pairs);
  const Rope rope{rig.upload(frequencies), test.rope_pairs};
  Attention layer{.shape = shape,
                  .score_scale = 1.5F / std::sqrt(static_cast<float>(shape.head_dim)),
                  .cache = rig.poisoned(rig.ops().kv_page_bytes(shape) * (page_count(test.sequences) + 1)),
                  .workspace = rig.poisoned(rig.ops().workspace_bytes(shape, limits_of(test.sequences)))};
  if (test.has_norms) {
    layer.query_norm = {rig.upload(normal_values(shape.head_dim, 21, 0.3F, 1)), 1e-6F};
    layer.key_norm = {rig.upload(normal_values(shape.head_dim, 22, 0.3F, 1)), 1e-2F};
  }
  const auto run = [&](const Step& step, Matrix projected, Operand out) {
    layer.rotations = rig.matrix(step.rows, 2 * rope.pairs);
    rig.ops().rope_rotations(step, rope, layer.rotations);
    rig.ops().attention(step, layer, projected, out);
  };
  const Mixer mixer{shape.input_columns(), shape.output_columns(), run, shape.window, test.distort};
  return run_sequences(rig, mixer, test.sequences, cut);
}

void check_attention(Rig& rig, Rig& other_rig, Rig& reference, const AttentionCase& test, double tolerance) {
  const AttentionShape& shape = test.shape;
  SCOPED_TRACE(fmt::format("{} heads of {}, window {}", shape.heads, shape.head_dim, shape.window));
  const Floats alone = run_attention(rig, test, kAlone);
  EXPECT_LT(worst_row_error(alone, run_attention(reference, test, kAlone), shape.output_columns()), tolerance);
  EXPECT_TRUE(alone == run_attention(other_rig, test, {.prompt_rows = 64, .generated_rows = 1, .together = true}));
  EXPECT_TRUE(alone == run_attention(rig, test, {.prompt_rows = 83, .generated_rows = 4, .together = true}));
}

TEST_P(OpTest, AttentionMatchesTheReferenceWithTheSameBitsHoweverItIsCut) {
  const std::vector<AttentionCase> cases = {
      {{6, 2, 24, false}, 12, false}, {{3, 3, 50, true}, 7, true},
      {{9, 3, 64, false}, 32, false}, {{7, 1, 80, false}, 40, true},
      {{4, 2, 128, false}, 64, true}, {{4, 1, 256, true}, 32, true},
      {{20, 1, 16, false}, 8, true},  {{2, 1, 64, true}, 16, true, {{2300, 2303}, {1022, 1027}, {510, 514}, {5, 8}}},
  };
  for (const AttentionCase& test : cases) check_attention(rig(), other_rig(), reference(), test, tolerance(3e-6, 2e-2));
}

// Prompts and generated tokens that end just before, at and past the window's length, and cross a page behind it.
std::vector<Sequence> sequences_around(int window) {
  return {{window - 1, window + 2},
          {window, window + 1},
          {window + 1, window + 2},
          {3 * window, 3 * window + 2},
          {window + kPageTokens - 3, window + kPageTokens + 3},
          {1, 4}};
}

TEST_P(OpTest, AttentionSeesOnlyItsWindow) {
  const std::vector<AttentionCase> cases = {
      {{2, 1, 64, false, 1}, 32, true, {{70, 73}, {1, 3}}},
      {{6, 2, 24, true, 5}, 12, false, sequences_around(5)},
      {{2, 2, 128, false, 64}, 64, true, sequences_around(64)},
      {{2, 1, 256, false, 100}, 128, true, sequences_around(100)},
      {{10, 1, 16, false, 128}, 8, true, sequences_around(128)},
      {{1, 1, 64, false, 9}, 16, true, {{2046, 2058}}},
      {{1, 1, 64, true, 700}, 16, true, {{1500, 1503}, {761, 766}, {5, 8}}},
  };
  for (const AttentionCase& test : cases) check_attention(rig(), other_rig(), reference(), test, tolerance(3e-6, 2e-2));
}

// With no norm and no turn, every back end rounds the very same keys.
AttentionCase with_exact_keys(const AttentionShape& shape, std::vector<Sequence> sequences = kShortSequences) {
  return {.shape = shape, .rope_pairs = 2, .has_norms = false, .sequences = std::move(sequences), .first_frequency = 0};
}

TEST_P(OpTest, AttentionRoundsAnFp8CacheAsTheReferenceDoes) {
  std::vector<AttentionCase> cases = {
      with_exact_keys({6, 2, 50, true, 0, true}),
      with_exact_keys({10, 1, 64, false, 5, true}, sequences_around(5)),
      with_exact_keys({4, 2, 128, false, 0, true}),
      with_exact_keys({2, 1, 256, true, 100, true}, sequences_around(100)),
      with_exact_keys({1, 1, 80, false, 0, true}, {{1022, 1027}, {510, 514}, {5, 8}}),
  };
  // More pages than a GPU widens at once.
  if (GetParam().needs_gpu)
    cases.push_back(with_exact_keys({128, 128, 4, false, 0, true}, std::vector(70, Sequence{2, 3})));
  for (const AttentionCase& test : cases) check_attention(rig(), other_rig(), reference(), test, tolerance(3e-6, 2e-2));
}

// A key next to a boundary may round the other way. Rounding all keys costs several times this tolerance.
TEST_P(OpTest, AttentionRoundsKeysToFp8AfterTheirNormAndTurn) {
  check_attention(rig(), other_rig(), reference(), {{4, 2, 128, false, 0, true}, 64, true}, 2e-2);
}

TEST_P(OpTest, AttentionScalesEachHeadOfAnFp8Cache) {
  constexpr AttentionShape kShape{1, 1, 64, false, 20, true};
  AttentionCase test = with_exact_keys(kShape, {{150, 156}, {60, 70}});
  test.distort = [&](int position, float* query) {
    float* key = query + kShape.key_column();
    float* value = query + kShape.value_column();
    // An outlier that no query meets makes the rest of the key subnormal.
    query[0] = 0;
    if (position % 2 == 0) key[0] = 0x1p14F;
    if (position % 7 == 3) std::fill_n(key, kShape.head_dim, 0);
    const float gain = position % 11 == 5 ? 0 : std::ldexp(1.0F, 30 - position / 32 * 15 + position % 3);
    for (int i = 0; i < kShape.head_dim; ++i) value[i] *= gain;
  };
  check_attention(rig(), other_rig(), reference(), test, tolerance(3e-6, 2e-2));
}

struct DeltaCase {
  DeltaShape shape;
  std::vector<Sequence> sequences = kShortSequences;
};

Floats run_delta(Rig& rig, const DeltaCase& test, Cut cut) {
  const DeltaShape& shape = test.shape;
  // From a memory of thousands of tokens to one of less than a token.
  Floats a_log(shape.value_heads);
  for (int head = 0; head < shape.value_heads; ++head) a_log[head] = std::array{-7.0F, 3.0F, -3.0F, 0.0F}[head % 4];
  const GatedDelta layer{
      .shape = shape,
      .conv = rig.upload(normal_values(size_t{1} * shape.conv_channels() * shape.conv_taps, 31, 0.5F, 0.2F)),
      .a_log = rig.upload(a_log),
      .dt_bias = rig.upload(normal_values(shape.value_heads, 32)),
      .output_norm = {rig.upload(normal_values(shape.value_dim, 33, 0.3F, 1)), 1e-4F},
      .states = rig.poisoned(rig.ops().delta_state_bytes(shape) * test.sequences.size()),
      .workspace = rig.poisoned(rig.ops().workspace_bytes(shape, limits_of(test.sequences)))};
  const auto run = [&](const Step& step, Matrix projected, Operand out) {
    rig.ops().gated_delta(step, layer, projected, out);
  };
  return run_sequences(rig, {shape.input_columns(), shape.output_columns(), run}, test.sequences, cut);
}

TEST_P(OpTest, GatedDeltaMatchesTheReferenceWithTheSameBitsHoweverItIsCut) {
  const std::vector<DeltaCase> cases = {
      {{2, 6, 24, 40, 4}},
      {{3, 3, 17, 9, 2}},
      {{1, 4, 64, 64, 5}},
      {{2, 4, 128, 128, 4}},
      {{1, 2, 272, 300, 4}, {{70, 73}, {3, 5}}},
      {{2, 6, 24, 40, 4, true}, {{70, 73}, {3, 5}}},
      {{2, 4, 128, 128, 4, true}, {{70, 73}, {3, 5}}},
      {{1, 3, 32, 64, 4}, {{1500, 1502}, {2, 80}}},
  };
  for (const DeltaCase& test : cases) {
    SCOPED_TRACE(fmt::format("keys of {}, values of {}", test.shape.key_dim, test.shape.value_dim));
    const Floats alone = run_delta(rig(), test, kAlone);
    EXPECT_LT(worst_row_error(alone, run_delta(reference(), test, kAlone), test.shape.output_columns()),
              tolerance(5e-6, 3e-2));
    EXPECT_TRUE(alone == run_delta(other_rig(), test, {.prompt_rows = 64, .generated_rows = 1, .together = true}));
    EXPECT_TRUE(alone == run_delta(rig(), test, {.prompt_rows = 128, .generated_rows = 4, .together = true}));
  }
}

}  // namespace
}  // namespace isobit::testing
