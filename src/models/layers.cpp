#include "models/layers.h"

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"

namespace isobit {
namespace {

Norm optional_norm(const Scope& layer, const char* name) {
  return name != nullptr ? layer.norm(name, layer.config().hidden_size) : Norm{};
}

class SelfAttention final : public Block {
 public:
  SelfAttention(const Scope& layer, const AttentionOptions& options) {
    const ModelConfig& config = layer.config();
    require(config.head_dim <= kMaxHeadDim, "this model's attention heads are {} wide; isobit supports up to {}",
            config.head_dim, kMaxHeadDim);
    const AttentionShape shape{.heads = config.heads,
                               .kv_heads = config.kv_heads,
                               .head_dim = config.head_dim,
                               .gated = options.gated,
                               .window = options.windowed ? config.window : 0,
                               .fp8_cache = layer.options().fp8_cache};
    const int kv_width = shape.kv_heads * shape.head_dim;
    const Scope self_attn = layer / "self_attn";

    input_layernorm_ = layer.norm("input_layernorm", config.hidden_size);
    qkv_proj_ = &self_attn.linear({{"q_proj", shape.key_column()}, {"k_proj", kv_width}, {"v_proj", kv_width}},
                                  config.hidden_size, Scope::Bias{options.qkv_bias});
    o_proj_ =
        &self_attn.linear({{"o_proj", config.hidden_size}}, shape.output_columns(), Scope::Bias{options.output_bias});
    attention_ = {.shape = shape, .score_scale = config.score_scale};
    output_norm_ = optional_norm(layer, options.output_norm);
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
            .state = shape.window > 0 ? StateKind::kWindowPage : StateKind::kPage,
            .state_bytes = backend.kv_page_bytes(shape),
            .flops_per_key = 4 * shape.output_columns()};
  }

  void run(const Pass& pass, std::byte* state) const override {
    Attention attention = attention_;
    const bool windowed = attention.shape.window > 0;
    attention.rotations = windowed ? pass.window_rotations : pass.rotations;
    attention.cache = state;
    attention.workspace = pass.workspace;
    pass.ops.attention(windowed ? pass.window_step : pass.step, attention, pass.project(input_layernorm_, *qkv_proj_),
                       pass.inner(*o_proj_));
    pass.add_to_residual(*o_proj_, output_norm_);
  }

 private:
  Norm input_layernorm_;
  const Linear* qkv_proj_;
  Attention attention_{};
  const Linear* o_proj_;
  Norm output_norm_;
};

class GatedDeltaNet final : public Block {
 public:
  explicit GatedDeltaNet(const Scope& layer) {
    const ModelConfig& config = layer.config();
    const DeltaConfig& sizes = config.delta;
    require(sizes.conv_taps <= kMaxConvTaps, "this model's convolution has {} taps; isobit supports up to {}",
            sizes.conv_taps, kMaxConvTaps);
    const DeltaShape shape{sizes.key_heads, sizes.value_heads, sizes.key_dim,
                           sizes.value_dim, sizes.conv_taps,   sizes.tiled_output};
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
            .state = StateKind::kSlot,
            .state_bytes = backend.delta_state_bytes(shape)};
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
  GatedMlp(const Scope& layer, const MlpOptions& options) : width_(layer.config().intermediate_size) {
    const ModelConfig& config = layer.config();
    require(!config.mlp_bias, "this model's config sets mlp_bias, which isobit does not support");

    input_norm_ = layer.norm(options.input_norm, config.hidden_size);
    mlp_ = (layer / "mlp").mlp(width_);
    output_norm_ = optional_norm(layer, options.output_norm);
  }

  BlockNeeds needs(const Backend& /*backend*/, const StepLimits& /*limits*/) const override {
    return {.operand_columns = width_};
  }

  void run(const Pass& pass, std::byte* /*state*/) const override {
    pass.ops.linear_gated(pass.normed(input_norm_, *mlp_.gate_up), *mlp_.gate_up->weight, pass.inner(*mlp_.down));
    pass.add_to_residual(*mlp_.down, output_norm_);
  }

 private:
  int width_;
  Norm input_norm_;
  Mlp mlp_;
  Norm output_norm_;
};

class MixtureOfExperts final : public Block {
 public:
  // `earlier` layers have experts too.
  MixtureOfExperts(const Scope& layer, int earlier)
      : earlier_(earlier), shared_width_(layer.config().mixture.shared_width) {
    const ModelConfig& config = layer.config();
    const MixtureConfig& sizes = config.mixture;
    require(sizes.experts <= kMaxExperts && sizes.top_k <= kMaxChosenExperts,
            "this model chooses {} of {} experts; isobit supports up to {} of {}", sizes.top_k, sizes.experts,
            kMaxChosenExperts, kMaxExperts);
    const Scope mlp = layer / "mlp";

    mixture_ = {.shape = {config.hidden_size, sizes.width, sizes.experts, sizes.top_k},
                .renormalize = sizes.renormalize,
                .norm = layer.norm("post_attention_layernorm", config.hidden_size)};
    std::vector<Scope::Part> router{{"gate", sizes.experts}};
    if (shared_width_ > 0) {
      router.push_back({"shared_expert_gate", 1});
      shared_expert_ = (mlp / "shared_expert").mlp(shared_width_);
    }
    router_ = &mlp.exact_linear(router, config.hidden_size);
    experts_ = (mlp / "experts").experts(sizes.experts, sizes.width);
  }

  BlockNeeds needs(const Backend& backend, const StepLimits& limits) const override {
    return {.operand_columns = shared_width_,
            .projected_columns = logit_columns() + mixture_.shape.hidden,
            .workspace_bytes = backend.workspace_bytes(mixture_.shape, limits)};
  }

  void run(const Pass& pass, std::byte* /*state*/) const override {
    const int64_t rows = pass.step.rows;
    Mixture mixture = mixture_;
    mixture.gate_up = experts_.gate_up->weight.get();
    mixture.down = experts_.down->weight.get();
    mixture.chosen = pass.chosen_experts + earlier_ * rows * mixture.shape.top_k;
    mixture.workspace = pass.workspace;
    if (shared_width_ > 0) {
      const auto [gate_up, down] = shared_expert_;
      const Matrix shared{pass.projected_memory + rows * logit_columns(), pass.step.rows, mixture.shape.hidden};
      pass.ops.linear_gated(pass.normed(mixture.norm, *gate_up), *gate_up->weight, pass.inner(*down));
      pass.ops.linear(pass.inner(*down), *down->weight, nullptr, shared);
      mixture.shared = shared.data;
    }
    pass.ops.mix_experts(mixture, pass.project(mixture.norm, *router_), pass.residual);
  }

 private:
  // Room for the router's logits, after which the shared expert's output starts aligned.
  int logit_columns() const { return round_up(router_->source.rows(), kAlignment / sizeof(float)); }

  int earlier_;
  int shared_width_;
  Mixture mixture_{};
  const Linear* router_;
  Mlp experts_;
  Mlp shared_expert_;
};

}  // namespace

std::unique_ptr<Block> self_attention(const Scope& layer, const AttentionOptions& options) {
  return std::make_unique<SelfAttention>(layer, options);
}

std::unique_ptr<Block> gated_delta_net(const Scope& layer) { return std::make_unique<GatedDeltaNet>(layer); }

std::unique_ptr<Block> gated_mlp(const Scope& layer, const MlpOptions& options) {
  return std::make_unique<GatedMlp>(layer, options);
}

std::unique_ptr<Block> mlp_or_experts(const Scope& layer, int index) {
  const MixtureConfig& mixture = layer.config().mixture;
  const auto next_dense = std::ranges::lower_bound(mixture.dense_layers, index);
  if (mixture.experts == 0 || (next_dense != mixture.dense_layers.end() && *next_dense == index)) {
    return gated_mlp(layer);
  }
  return std::make_unique<MixtureOfExperts>(layer, index - (next_dense - mixture.dense_layers.begin()));
}

}  // namespace isobit
