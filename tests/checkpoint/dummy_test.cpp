#include <cmath>
#include <map>
#include <numeric>

#include "checkpoint/helpers.h"

namespace isobit {
namespace {

std::unique_ptr<Checkpoint> dummy(const std::string& model = "Qwen/Qwen3.5-4B") {
  return Checkpoint::open({.model = model, .dummy = true});
}

double mean(const std::vector<float>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / values.size();
}

std::vector<float> values_of(Checkpoint& checkpoint, StoredTensor tensor) {
  checkpoint.read(tensor);
  return tensor.decode();
}

TEST(DummyWeights, DependOnTheNameAloneAndOutliveLargerRequests) {
  const auto first = dummy();
  StoredTensor early = first->tensor("a.weight", {3, 50});
  first->read(early);
  const StoredTensor early_norm = first->tensor("norm.weight", {50});
  first->release(first->tensor("large.weight", {2000, 2560}));
  EXPECT_EQ(early.decode(), values_of(*first, first->tensor("a.weight", {3, 50})));
  EXPECT_NE(early.decode(), values_of(*first, first->tensor("b.weight", {3, 50})));
  EXPECT_EQ(early_norm.decode(), dummy()->tensor("norm.weight", {50}).decode());
}

TEST(DummyWeights, MatricesHaveAboutUnitGain) {
  for (const std::string_view model : built_in_shapes()) {
    for (const char* suffix : {"", "-FP8", ":Q4_K_M", "-GGUF:Q8_0", ":IQ4_XS"}) {
      const auto checkpoint = dummy(std::string(model) + suffix);
      const int hidden = checkpoint->config().hidden_size;
      const auto values = values_of(*checkpoint, checkpoint->tensor("layers.0.mlp.up_proj.weight", {32, hidden}));
      const double gain = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / 32);
      EXPECT_NEAR(gain, 1, 0.2) << model << suffix;
      EXPECT_NEAR(mean(values) * std::sqrt(hidden), 0, 0.1) << model << suffix;
    }
  }
}

// A real file of this model has 374 matrices in Q4_K and 61 in Q6_K.
TEST(DummyWeights, MixTypesAsLlamaQuantizeDoes) {
  const auto gemma = dummy("google/gemma-3-27b-it:Q4_K_M");
  std::map<std::string_view, int> counts{{format_name(gemma->tensor("embed_tokens.weight", {1, 256}).format), 1}};
  for (size_t layer = 0; layer < gemma->config().layers.size(); ++layer) {
    for (const char* part : {"q", "k", "v", "o", "gate", "up", "down"}) {
      ++counts[format_name(gemma->tensor(fmt::format("layers.{}.{}_proj.weight", layer, part), {1, 256}).format)];
    }
  }
  EXPECT_EQ(counts, (std::map<std::string_view, int>{{"Q4_K", 374}, {"Q6_K", 61}}));
  EXPECT_TRUE(fails_with("choose one of", [] { dummy("Qwen/Qwen3-32B:Q1_X")->tensor("a.weight", {1, 256}); }));
}

TEST(DummyWeights, NormsScaleByAboutOne) {
  EXPECT_NEAR(mean(dummy()->tensor("layers.0.input_layernorm.weight", {256}).decode()), 0, 0.02);
  EXPECT_NEAR(mean(dummy()->tensor("layers.0.linear_attn.norm.weight", {256}).decode()), 1, 0.02);
  EXPECT_NEAR(mean(dummy("Qwen/Qwen3-0.6B")->tensor("layers.0.input_layernorm.weight", {256}).decode()), 1, 0.02);
}

TEST(DummyWeights, AnImpossibleTensorIsRefused) {
  EXPECT_TRUE(fails_with("too little memory", [] { dummy()->tensor("a.weight", {1 << 24, 1 << 24}); }));
}

}  // namespace
}  // namespace isobit
