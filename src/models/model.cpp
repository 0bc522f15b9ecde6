#include "models/model.h"

#include <algorithm>

#include "base/error.h"
#include "models/family.h"

namespace isobit {
namespace {

template <typename T>
T& of_kind(StateKind kind, T* page, T* window_page, T* slot) {
  if (kind == StateKind::kSlot) return *slot;
  return kind == StateKind::kPage ? *page : *window_page;
}

}  // namespace

Model::Model(Checkpoint& checkpoint, Backend& backend, const ModelOptions& options)
    : backend_(backend),
      parameters_(backend),
      hidden_size_(checkpoint.config().hidden_size),
      window_(checkpoint.config().window),
      embedding_scale_(checkpoint.config().embedding_scale),
      rope_(upload(checkpoint.config().rope)),
      window_rope_(upload(checkpoint.config().window_rope)) {
  const ModelConfig& config = checkpoint.config();
  require(config.vocab_size <= kMaxVocabulary, "this model has {} tokens; isobit supports up to {}", config.vocab_size,
          kMaxVocabulary);
  const Family& family = find_family(config.family);
  const Scope model(checkpoint, parameters_, options);
  const int layers = static_cast<int>(config.layers.size());

  embed_tokens_ = &model.linear({{"embed_tokens", config.vocab_size}}, hidden_size_);
  for (int i = 0; i < layers; ++i) family.add_layer(model / "layers" / std::to_string(i), i, blocks_);
  norm_ = model.norm("norm", hidden_size_);
  lm_head_ = config.tied_embeddings ? embed_tokens_ : &model.linear({{"lm_head", config.vocab_size}}, hidden_size_);
  if (const MixtureConfig& mixture = config.mixture; mixture.experts > 0) {
    routing_ = {layers - static_cast<int>(mixture.dense_layers.size()), mixture.experts, mixture.top_k};
  }
}

Rope Model::upload(const RopeConfig& rope) {
  if (rope.frequencies.empty()) return {};
  return {.frequencies = parameters_.upload(rope.frequencies),
          .pairs = static_cast<int>(rope.frequencies.size()),
          .amplitude = static_cast<float>(rope.amplitude)};
}

std::array<size_t, Model::kScratchCount> Model::scratch_sizes(const StepLimits& limits) const {
  const size_t column_bytes = sizeof(float) * limits.rows;
  std::array<size_t, kScratchCount> sizes{};
  sizes[kResidual] = sizes[kProjected] = column_bytes * hidden_size_;
  sizes[kRotations] = column_bytes * 2 * rope_.pairs;
  sizes[kWindowRotations] = column_bytes * 2 * window_rope_.pairs;
  sizes[kNormed] = backend_.operand_bytes(limits.rows, hidden_size_);
  sizes[kChosen] = sizeof(int32_t) * routing_.layers * limits.rows * routing_.top_k;
  for (const auto& block : blocks_) {
    const BlockNeeds needs = block->needs(backend_, limits);
    sizes[kInner] = std::max(sizes[kInner], backend_.operand_bytes(limits.rows, needs.operand_columns));
    sizes[kProjected] = std::max(sizes[kProjected], column_bytes * needs.projected_columns);
    sizes[kWorkspace] = std::max(sizes[kWorkspace], needs.workspace_bytes);
  }
  return sizes;
}

ModelNeeds Model::needs(const StepLimits& limits) const {
  ModelNeeds total{.window = window_};
  for (const size_t bytes : scratch_sizes(limits)) total.scratch_bytes += bytes;
  for (const auto& block : blocks_) {
    const BlockNeeds needs = block->needs(backend_, limits);
    of_kind(needs.state, &total.page_bytes, &total.window_page_bytes, &total.slot_bytes) += needs.state_bytes;
    (needs.state == StateKind::kWindowPage ? total.window_flops_per_key : total.flops_per_key) += needs.flops_per_key;
  }
  return total;
}

WeightCost Model::weight_cost() const {
  const auto values = [](const WeightSource& source) { return int64_t{source.rows()} * source.inputs(); };
  WeightCost cost{.common_bytes = stored_bytes(*lm_head_), .head_values = values(lm_head_->source)};
  for (const Linear& linear : parameters_.linears()) {
    if (&linear == embed_tokens_ || &linear == lm_head_) continue;
    const bool routed = linear.source.experts > 0;
    (routed ? cost.expert_bytes : cost.common_bytes) += stored_bytes(linear);
    cost.active_values += values(linear.source) * (routed ? routing_.top_k : 1);
  }
  return cost;
}

void Model::load(Checkpoint& checkpoint, const StepLimits& limits, const StateCounts& counts) {
  parameters_.load(checkpoint);
  std::ranges::transform(scratch_sizes(limits), scratch_.begin(),
                         [&](size_t bytes) { return backend_.allocate(bytes); });
  for (const auto& block : blocks_) {
    const BlockNeeds needs = block->needs(backend_, limits);
    const int count = of_kind(needs.state, &counts.pages, &counts.window_pages, &counts.slots);
    states_.push_back({needs.state, needs.state_bytes, backend_.allocate(needs.state_bytes * count)});
  }
}

void Model::forward(const Step& step, const int32_t* last_sampled, const int32_t* window_pages) const {
  Step window_step = step;
  if (window_pages != nullptr) window_step.pages = window_pages;
  const Pass pass{.ops = backend_,
                  .step = step,
                  .window_step = window_step,
                  .residual = {floats(kResidual), step.rows, hidden_size_},
                  .rotations = {floats(kRotations), step.rows, 2 * rope_.pairs},
                  .window_rotations = {floats(kWindowRotations), step.rows, 2 * window_rope_.pairs},
                  .chosen_experts = reinterpret_cast<int32_t*>(scratch_[kChosen].get()),
                  .normed_memory = scratch_[kNormed].get(),
                  .inner_memory = scratch_[kInner].get(),
                  .projected_memory = floats(kProjected),
                  .workspace = scratch_[kWorkspace].get()};
  backend_.rope_rotations(step, rope_, pass.rotations);
  if (window_ > 0) backend_.rope_rotations(step, window_rope_, pass.window_rotations);
  backend_.embed(step, last_sampled, *embed_tokens_->weight, embedding_scale_, pass.residual);
  for (size_t i = 0; i < blocks_.size(); ++i) blocks_[i]->run(pass, states_[i].memory.get());
}

void Model::copy_state(StateKind kind, int to, int from) const {
  for (const auto& [its_kind, bytes, memory] : states_) {
    if (its_kind == kind && bytes > 0) backend_.copy(memory.get() + to * bytes, memory.get() + from * bytes, bytes);
  }
}

void Model::logits(const int32_t* rows, Matrix out) const {
  const Operand input = Pass::operand_for(*lm_head_, scratch_[kNormed].get(), out.rows);
  backend_.rms_norm({floats(kResidual), out.rows, hidden_size_}, rows, norm_, input);
  backend_.linear(input, *lm_head_->weight, nullptr, out);
}

}  // namespace isobit
