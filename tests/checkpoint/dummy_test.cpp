#include <algorithm>
#include <cmath>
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

TEST(DummyWeights, DependOnTheNameAloneAndOutliveLargerRequests) {
  const auto first = dummy();
  const StoredTensor early = first->tensor("a.weight", {3, 50});
  const StoredTensor early_norm = first->tensor("norm.weight", {50});
  first->release(first->tensor("large.weight", {2000, 2560}));
  EXPECT_EQ(early.decode(), first->tensor("a.weight", {3, 50}).decode());
  EXPECT_NE(early.decode(), first->tensor("b.weight", {3, 50}).decode());
  EXPECT_EQ(early_norm.decode(), dummy()->tensor("norm.weight", {50}).decode());
}

TEST(DummyWeights, MatricesHaveAboutUnitGainAndNoZeros) {
  for (const std::string_view model : built_in_shapes()) {
    const auto checkpoint = dummy(std::string(model));
    const int hidden = checkpoint->config().hidden_size;
    const std::vector<float> values = checkpoint->tensor("layers.0.mlp.up_proj.weight", {32, hidden}).decode();
    const double gain = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / 32);
    EXPECT_NEAR(gain, 1, 0.1) << model;
    EXPECT_NEAR(mean(values) * std::sqrt(hidden), 0, 0.03) << model;
    EXPECT_EQ(std::ranges::count(values, 0.0F), 0) << model;
  }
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
