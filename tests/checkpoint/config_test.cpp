#include <fmt/ranges.h>

#include <array>
#include <utility>

#include "checkpoint/helpers.h"

namespace isobit {
namespace {

using enum LayerKind;

std::string describe(const ModelConfig& config) {
  std::string layers;
  for (const LayerKind kind : config.layers) layers += "AWD"[static_cast<int>(kind)];
  const DeltaConfig& delta = config.delta;
  const MixtureConfig& mixture = config.mixture;
  return fmt::format("{} {} {} {} {} {} {} {} {} {}", config.family, layers,
                     std::array{config.vocab_size, config.hidden_size, config.intermediate_size, config.heads,
                                config.kv_heads, config.head_dim, config.max_positions, config.window},
                     std::array{config.tied_embeddings, config.attention_bias, config.mlp_bias, mixture.renormalize},
                     std::array{delta.key_heads, delta.value_heads, delta.key_dim, delta.value_dim, delta.conv_taps},
                     std::array{mixture.experts, mixture.top_k, mixture.width, mixture.shared_width},
                     std::array<double, 3>{config.norm_epsilon, config.rope.amplitude, config.score_scale},
                     config.rope.frequencies, config.window_rope.frequencies, config.quantization.scheme);
}

ModelConfig built_in(std::string_view name, const std::string& overrides = "") {
  return Checkpoint::open({.model = std::string(name), .dummy = true, .config_overrides = overrides})->config();
}

class ConfigTest : public FolderTest {
 protected:
  std::unique_ptr<Checkpoint> open(std::string_view text, const std::string& overrides = "") const {
    write("config.json", text);
    return Checkpoint::open({.model = folder_, .dummy = true, .config_overrides = overrides});
  }

  ModelConfig parse(std::string_view family, std::string_view keys, const std::string& overrides = "") const {
    return open(fmt::format(R"({{"model_type": "{}"{}{}}})", family, keys.empty() ? "" : ", ", keys), overrides)
        ->config();
  }
};

TEST_F(ConfigTest, BuiltInShapesEqualTheRealConfigs) {
  const auto models = std::filesystem::path(ISOBIT_SOURCE_DIR) / "../shared/models";
  if (!exists(models)) GTEST_SKIP() << "no folder ../shared";
  int compared = 0;
  for (const std::string_view shape : built_in_shapes()) {
    for (const std::string& name : {std::string(shape), std::string(shape) + "-FP8"}) {
      const std::string base = name.substr(name.find('/') + 1);
      const auto folder = models / (base == "Llama-3.1-8B" ? "Meta-" + base : base);
      if (!exists(folder)) continue;
      EXPECT_EQ(describe(built_in(name)), describe(Checkpoint::open({.model = folder, .dummy = true})->config()));
      ++compared;
    }
  }
  EXPECT_EQ(compared, built_in_shapes().size() - 1) << "only Qwen3-30B-A3B has no config there";
}

TEST_F(ConfigTest, GemmaScalesOnlyItsGlobalLayers) {
  const ModelConfig old_style = parse("gemma3_text", R"("head_dim": 4, "rope_theta": 900, "rope_local_base_freq": 25,
      "rope_scaling": {"rope_type": "linear", "factor": 2})");
  EXPECT_EQ(old_style.rope.frequencies, (std::vector{0.5, 0.5 / 30}));
  EXPECT_EQ(old_style.window_rope.frequencies, (std::vector{1.0, 0.2}));
  EXPECT_EQ(old_style.max_positions, 131072);
  const std::string by_layer = R"("rope_parameters": {"sliding_attention": {"rope_theta": 25},
      "full_attention": {"rope_theta": 900, "rope_type": "linear", "factor": 2}})";
  EXPECT_EQ(describe(parse("gemma3_text", R"("head_dim": 4, )" + by_layer)), describe(old_style));
  EXPECT_EQ(describe(parse("gemma3_text", R"("head_dim": 4)", "{" + by_layer + "}")), describe(old_style));
  const ModelConfig unscaled = parse("gemma3_text", R"("head_dim": 4, )" + by_layer, R"({"rope_scaling": null})");
  EXPECT_EQ(unscaled.rope.frequencies, (std::vector{1.0, 1.0 / 30}));
  EXPECT_EQ(unscaled.window_rope.frequencies, old_style.window_rope.frequencies);
}

TEST_F(ConfigTest, SomeLayersOfAMixtureMayBeDense) {
  const MixtureConfig mixture = parse("qwen3_moe", R"("num_hidden_layers": 6, "num_local_experts": 9,
      "decoder_sparse_step": 2, "mlp_only_layers": [3])")
                                    .mixture;
  EXPECT_EQ(mixture.experts, 9);
  EXPECT_EQ(mixture.dense_layers, (std::vector{0, 2, 3, 4}));
}

TEST_F(ConfigTest, MissingHeadSizesFollowTheFamily) {
  constexpr const char* kKeys = R"("hidden_size": 640, "num_attention_heads": 64)";
  const auto heads = [&](std::string_view family, const std::string& more = "") {
    const ModelConfig config = parse(family, kKeys + more);
    return std::pair(config.kv_heads, config.head_dim);
  };
  EXPECT_EQ(heads("llama"), std::pair(64, 10));
  EXPECT_EQ(heads("qwen2"), std::pair(32, 10));
  EXPECT_EQ(heads("qwen3"), std::pair(32, 128));
  EXPECT_EQ(heads("qwen3", R"(, "num_key_value_heads": null)"), std::pair(64, 128));
  EXPECT_EQ(heads("qwen3_5"), std::pair(4, 256));
}

TEST_F(ConfigTest, FlatAndNestedAgree) {
  const std::string keys = R"("num_hidden_layers": 5, "full_attention_interval": 2, "rope_theta": 5e4)";
  const ModelConfig flat = parse("qwen3_5_text", keys);
  EXPECT_EQ(describe(flat), describe(parse("qwen3_5", R"("text_config": {)" + keys + "}")));
  EXPECT_EQ(flat.layers, (std::vector{kGatedDelta, kAttention, kGatedDelta, kAttention, kGatedDelta}));
  EXPECT_EQ(flat.rope.frequencies.size(), 32);
}

TEST_F(ConfigTest, TheTopLevelDecidesTying) {
  const std::string text = R"("text_config": {"tie_word_embeddings": true})";
  EXPECT_FALSE(parse("qwen3_5", R"("tie_word_embeddings": false, )" + text).tied_embeddings);
  EXPECT_TRUE(parse("qwen3_5", text).tied_embeddings);
}

// The figures are from transformers 5.17, which computes them in float32.
TEST_F(ConfigTest, RopeEqualsTransformers) {
  struct Case {
    std::string_view scaling;
    std::array<double, 4> frequencies;
    double amplitude;
  };
  const std::vector<Case> cases{
      {R"("rope_type": "default")", {1, 0.2659148, 0.070710681, 0.018803015}, 1},
      {R"("type": "linear", "factor": 3.0)", {0.33333334, 0.088638268, 0.023570227, 0.0062676719}, 1},
      {R"("rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 5.0)",
       {1, 0.2659148, 0.04559359, 0.0023503769},
       1},
      {R"("type": "yarn", "factor": 4.0)", {1, 0.1994361, 0.035355341, 0.0047007538}, 1.138629436},
      {R"("type": "yarn", "factor": null, "original_max_position_embeddings": 100)",
       {1, 0.20682262, 0.039283711, 0.0062676715},
       1.109861229},
      {R"("type": "yarn", "factor": 4.0, "truncate": false, "beta_fast": 16, "beta_slow": 2)",
       {1, 0.24373475, 0.031031288, 0.0047007538},
       1.138629436},
      {R"("type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.2)",
       {1, 0.1994361, 0.035355341, 0.0047007538},
       0.9405715251},
      {R"("type": "yarn", "factor": 2.0, "attention_factor": 1.5)", {1, 0.22159566, 0.047140457, 0.0094015077}, 1.5},
  };
  for (const auto& [scaling, frequencies, amplitude] : cases) {
    for (const auto& spelling : {fmt::format(R"("rope_theta": 200, "rope_scaling": {{{}}})", scaling),
                                 fmt::format(R"("rope_parameters": {{"rope_theta": 200, {}}})", scaling)}) {
      const RopeConfig rope = parse("llama", R"("head_dim": 8, "max_position_embeddings": 300, )" + spelling).rope;
      ASSERT_EQ(rope.frequencies.size(), frequencies.size());
      for (size_t i = 0; i < frequencies.size(); ++i)
        EXPECT_NEAR(rope.frequencies[i] / frequencies[i], 1, 5e-7) << spelling;
      EXPECT_NEAR(rope.amplitude, amplitude, 1e-8) << spelling;
    }
  }
}

TEST_F(ConfigTest, YarnAsAnOverrideRaisesTheLimit) {
  const std::string yarn = R"({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768})";
  const ModelConfig config = built_in("Qwen/Qwen3-0.6B", R"({"rope_scaling": )" + yarn + "}");
  EXPECT_EQ(config.max_positions, 131072);
  EXPECT_EQ(config.rope.frequencies.back(), built_in("Qwen/Qwen3-0.6B").rope.frequencies.back() / 4);
}

TEST_F(ConfigTest, OverridesWinInAnySpelling) {
  const std::string expected = describe(
      parse("qwen3_5",
            R"("rope_theta": 7e3, "partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear", "factor": 2})"));
  const std::string file =
      R"("text_config": {"rope_parameters": {"rope_type": "yarn", "factor": 8, "rope_theta": 9, "partial_rotary_factor": 0.5}})";
  for (const char* overrides :
       {R"({"rope_theta": 7e3, "rope_scaling": {"type": "linear", "factor": 2}})",
        R"({"rope_parameters": {"rope_theta": 7e3, "rope_type": "linear", "factor": 2}})",
        R"({"text_config": {"rope_parameters": {"rope_theta": 7e3, "rope_type": "linear", "factor": 2}}})"}) {
    EXPECT_EQ(describe(parse("qwen3_5", file, overrides)), expected) << overrides;
  }
  EXPECT_EQ(parse("qwen3_5", file, R"({"rope_scaling": null})").rope.amplitude, 1);
}

TEST_F(ConfigTest, OverridingTheDepthCutsTheListOfLayers) {
  const std::string file =
      R"("num_hidden_layers": 3, "layer_types": ["full_attention", "linear_attention", "full_attention"])";
  EXPECT_EQ(parse("qwen3_5", file, R"({"num_hidden_layers": 2})").layers, (std::vector{kAttention, kGatedDelta}));
  EXPECT_EQ(parse("qwen3_5", file, R"({"full_attention_interval": 1})").layers, std::vector(3, kAttention));
}

TEST_F(ConfigTest, RefusesWhatItCannotHonour) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"("quantization_config": {"quant_method": "awq"})", R"(quantization "awq")"},
      {R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]})", "a multiple of 128"},
      {R"("quantization_config": {"quant_method": "compressed-tensors",
          "config_groups": {"a": {"weights": {"type": "int", "num_bits": 4}}}})",
       "4-bit int"},
      {R"("quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"a": 1}})",
       "transform_config"},
      {R"("final_logit_softcapping": 30)", "final_logit_softcapping is not supported"},
      {R"("hidden_act": "gelu")", R"(activation "gelu")"},
      {R"("use_sliding_window": true)", "use_sliding_window is not supported"},
      {R"("is_causal": false)", "bidirectional"},
      {R"("rope_scaling": {"type": "dynamic", "factor": 2})", R"(rope type "dynamic")"},
      {R"("rope_scaling": {"type": "yarn"})", "needs the key factor"},
      {R"("rope_scaling": "yarn")", "rope_scaling must be an object"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor is not supported"},
      {R"("head_dim": 7)", "must be even"},
      {R"("num_key_value_heads": 5)", "(32) must be a multiple of num_key_value_heads (5)"},
      {R"("num_attention_heads": 0)", "num_attention_heads must be a whole number from 1"},
      {R"("hidden_size": 1e30)", "hidden_size must be a whole number"},
      {R"("vocab_size": 10.5)", "vocab_size must be a whole number"},
      {R"("rms_norm_eps": "1e-6")", "rms_norm_eps must be a number"},
      {R"("tie_word_embeddings": "no")", "must be true or false"},
      {R"("layer_types": ["full_attention"])", "lists 1 layers, but num_hidden_layers is 32"},
      {R"("layer_types": ["linear_attention"])", R"(layer type "linear_attention")"},
      {R"("text_config": [])", "text_config must hold a JSON object"},
      {R"("eos_token_id": ["</s>"])", "eos_token_id must be a whole number"},
      {R"("head_dim": 8,)", "config.json is not valid JSON"}};
  for (const auto& one : cases) EXPECT_TRUE(fails_with(one.second, [&] { parse("qwen3", one.first); }));
  EXPECT_TRUE(
      fails_with("multiple of linear_num_key_heads", [&] { parse("qwen3_5", R"("linear_num_key_heads": 5)"); }));
  EXPECT_TRUE(fails_with("has no model_type", [&] { open("{}"); }));
  EXPECT_TRUE(fails_with("--hf-overrides is not valid JSON", [&] { parse("llama", "", "{a: 1}"); }));
  EXPECT_TRUE(fails_with("--hf-overrides must hold a JSON object", [&] { parse("llama", "", "[]"); }));
}

TEST_F(ConfigTest, TheFamilyIsCheckedBeforeAnythingElse) {
  write("config.json", R"({"model_type": "gemma3_text", "hidden_act": "gelu", "text_config": 1})");
  const CheckpointSource source{.model = folder_,
                                .check_family = [](const std::string& family) { fail("no {}!", family); }};
  EXPECT_TRUE(fails_with("no gemma3!", [&] { Checkpoint::open(source); }));
}

TEST_F(ConfigTest, GenerationConfigJoinsBothFiles) {
  write("generation_config.json",
        "\xEF\xBB\xBF"
        R"({"eos_token_id": [9, 3, -1, 100], "temperature": 0.5, "top_k": 20, "top_p": null})");
  const auto checkpoint = open(
      R"({"model_type": "qwen3_5", "eos_token_id": 5, "text_config": {"vocab_size": 100, "eos_token_id": [3, 7]}})");
  const GenerationConfig& generation = checkpoint->generation_config();
  EXPECT_EQ(generation.stop_tokens, (std::vector{3, 5, 7, 9}));
  EXPECT_EQ(generation.temperature, 0.5F);
  EXPECT_EQ(generation.top_k, 20);
  EXPECT_EQ(generation.top_p, std::nullopt);
}

}  // namespace
}  // namespace isobit
