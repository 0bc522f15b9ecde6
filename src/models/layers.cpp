#include "models/layers.h"

#include <cmath>

#include "base/error.h"

namespace isobit {
namespace {

class SelfAttention final : public Block {
 public:
  SelfAttention(const Scope& layer, const AttentionOptions& options) {
    const ModelConfig& config = layer.config();
    require(config.head_dim <= kMaxHeadDim, "this model's attention heads are {} wide; isobit supports up to {}",
            config.head_dim, kMaxHeadDim);
    const AttentionShape shape{config.heads, config.kv_heads, config.head_dim, options.gated};
    const int kv_width = shape.kv_heads * shape.head_dim;
    const Scope self_attn = layer / "self_attn";

    input_layernorm_ = layer.norm("input_layernorm", config.hidden_size);
    qkv_proj_ = &self_attn.linear({{"q_proj", shape.key_column()}, {"k_proj", kv_width}, {"v_proj", kv_width}},
                                  config.hidden_size, Scope::Bias{options.qkv_bias});
    o_proj_ =
        &self_attn.linear({{"o_proj", config.hidden_size}}, shape.output_columns(), Scope::Bias{options.output_bias});
    attention_ = {.shape = shape, .score_scale = static_cast<float>(1 / std::sqrt(shape.head_dim))};
    if (options.qk_norm) {
      attention_.query_norm = self_attn.norm("q_norm", shape.head_dim);
      attention_.key_norm = self_attn.norm("k_norm", shape.head_dim);
    }
  }

  BlockNeeds needs(const Backend& backend, const StepLimits& limits) const override {
    const AttentionShape& shape = attention_.shape;
    return {.operand_columns = shape.output_columns(),
            .projected_columns = shape.input_columns(),
            .workspace_bytes = backend.workspace_bytes(shape, limits),
            .page_bytes = backend.kv_page_bytes(shape),
            .flops_per_key = 4 * shape.output_columns()};
  }

  void run(const Pass& pass, std::byte* state) const override {
    Attention attention = attention_;
    attention.rotations = pass.rotations;
    attention.cache = state;
    attention.workspace = pass.workspace;
    pass.ops.attention(pass.step, attention, pass.project(input_layernorm_, *qkv_proj_), pass.inner(*o_proj_));
    pass.add_to_residual(*o_proj_);
  }

 private:
  Norm input_layernorm_;
  const Linear* qkv_proj_;
  Attention attention_{};
  const Linear* o_proj_;
};

class GatedDeltaNet final : public Block {
 public:
  explicit GatedDeltaNet(const Scope& layer) {
    const ModelConfig& config = layer.config();
    const DeltaConfig& sizes = config.delta;
    require(sizes.conv_taps <= kMaxConvTaps, "this model's convolution has {} taps; isobit supports up to {}",
            sizes.conv_taps, kMaxConvTaps);
    const DeltaShape shape{sizes.key_heads, sizes.value_heads, sizes.key_dim, sizes.value_dim, sizes.conv_taps};
    const Scope linear_attn = layer / "linear_attn";

    input_layernorm_ = layer.norm("input_layernorm", config.hidden_size);
    in_proj_ = &linear_attn.linear({{"in_proj_qkv", shape.conv_channels()},
                                    {"in_proj_z", shape.output_columns()},
                                    {"in_proj_b", shape.value_heads},
                                    {"in_proj_a", shape.value_heads}},
                                   config.hidden_size);
    delta_ = {.shape = shape,
              .conv = linear_attn.floats("conv1d.weight", {shape.conv_channels(), 1, shape.conv_taps}),
              .a_log = linear_attn.floats("A_log", {shape.value_heads}),
              .dt_bias = linear_attn.floats("dt_bias", {shape.value_heads}),
              // This norm's scale is stored whole, even where the family's others are stored less one.
              .output_norm = {linear_attn.floats("norm.weight", {shape.value_dim}), config.norm_epsilon}};
    out_proj_ = &linear_attn.linear({{"out_proj", config.hidden_size}}, shape.output_columns());
  }

  BlockNeeds needs(const Backend& backend, const StepLimits& limits) const override {
    const DeltaShape& shape = delta_.shape;
    return {.operand_columns = shape.output_columns(),
            .projected_columns = shape.input_columns(),
            .workspace_bytes = backend.workspace_bytes(shape, limits),
            .slot_bytes = backend.delta_state_bytes(shape)};
  }

  void run(const Pass& pass, std::byte* state) const override {
    GatedDelta delta = delta_;
    delta.states = state;
    delta.workspace = pass.workspace;
    pass.ops.gated_delta(pass.step, delta, pass.project(input_layernorm_, *in_proj_), pass.inner(*out_proj_));
    pass.add_to_residual(*out_proj_);
  }

 private:
  Norm input_layernorm_;
  const Linear* in_proj_;
  GatedDelta delta_{};
  const Linear* out_proj_;
};

class GatedMlp final : public Block {
 public:
  explicit GatedMlp(const Scope& layer) : width_(layer.config().intermediate_size) {
    const ModelConfig& config = layer.config();
    require(!config.mlp_bias, "this model's config sets mlp_bias, which isobit does not support");
    const Scope mlp = layer / "mlp";

    post_attention_layernorm_ = layer.norm("post_attention_layernorm", config.hidden_size);
    gate_up_proj_ = &mlp.gate_up({"gate_proj", width_}, {"up_proj", width_}, config.hidden_size);
    down_proj_ = &mlp.linear({{"down_proj", config.hidden_size}}, width_);
  }

  BlockNeeds needs(const Backend& /*backend*/, const StepLimits& /*limits*/) const override {
    return {.operand_columns = width_};
  }

  void run(const Pass& pass, std::byte* /*state*/) const override {
    const Operand input = pass.normed(post_attention_layernorm_, *gate_up_proj_);
    pass.ops.linear_gated(input, *gate_up_proj_->weight, pass.inner(*down_proj_));
    pass.add_to_residual(*down_proj_);
  }

 private:
  int width_;
  Norm post_attention_layernorm_;
  const Linear* gate_up_proj_;
  const Linear* down_proj_;
};

}  // namespace

std::unique_ptr<Block> self_attention(const Scope& layer, const AttentionOptions& options) {
  return std::make_unique<SelfAttention>(layer, options);
}

std::unique_ptr<Block> gated_delta_net(const Scope& layer) { return std::make_unique<GatedDeltaNet>(layer); }

std::unique_ptr<Block> gated_mlp(const Scope& layer) { return std::make_unique<GatedMlp>(layer); }

}  // namespace isobit
