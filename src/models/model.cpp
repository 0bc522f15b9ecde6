#include "models/model.h"

#include <algorithm>

#include "base/error.h"
#include "models/family.h"

namespace isobit {

Model::Model(Checkpoint& checkpoint, Backend& backend)
    : backend_(backend), parameters_(backend), hidden_size_(checkpoint.config().hidden_size) {
  const ModelConfig& config = checkpoint.config();
  require(config.vocab_size <= kMaxVocabulary, "this model has {} tokens; isobit supports up to {}", config.vocab_size,
          kMaxVocabulary);
  const Family& family = find_family(config.family);
  const Scope model(checkpoint, parameters_, family.norm_offset);

  rope_ = {.frequencies = parameters_.upload(config.rope.frequencies),
           .pairs = static_cast<int>(config.rope.frequencies.size()),
           .amplitude = static_cast<float>(config.rope.amplitude)};
  embed_tokens_ = &model.linear({{"embed_tokens", config.vocab_size}}, hidden_size_);
  for (size_t i = 0; i < config.layers.size(); ++i) {
    family.add_layer(model / "layers" / std::to_string(i), config.layers[i], blocks_);
  }
  norm_ = model.norm("norm", hidden_size_);
  lm_head_ = config.tied_embeddings ? embed_tokens_ : &model.linear({{"lm_head", config.vocab_size}}, hidden_size_);
}

std::array<size_t, Model::kScratchCount> Model::scratch_sizes(const StepLimits& limits) const {
  const size_t column_bytes = sizeof(float) * limits.rows;
  std::array<size_t, kScratchCount> sizes{};
  sizes[kResidual] = column_bytes * hidden_size_;
  sizes[kRotations] = column_bytes * 2 * rope_.pairs;
  sizes[kNormed] = backend_.operand_bytes(limits.rows, hidden_size_);
  for (const auto& block : blocks_) {
    const BlockNeeds needs = block->needs(backend_, limits);
    sizes[kInner] = std::max(sizes[kInner], backend_.operand_bytes(limits.rows, needs.operand_columns));
    sizes[kProjected] = std::max(sizes[kProjected], column_bytes * needs.projected_columns);
    sizes[kWorkspace] = std::max(sizes[kWorkspace], needs.workspace_bytes);
  }
  return sizes;
}

ModelNeeds Model::needs(const StepLimits& limits) const {
  ModelNeeds total;
  for (const size_t bytes : scratch_sizes(limits)) total.scratch_bytes += bytes;
  for (const auto& block : blocks_) {
    const BlockNeeds needs = block->needs(backend_, limits);
    total.page_bytes += needs.page_bytes;
    total.slot_bytes += needs.slot_bytes;
    total.flops_per_key += needs.flops_per_key;
  }
  return total;
}

void Model::load(Checkpoint& checkpoint, const StepLimits& limits, int pages) {
  parameters_.load(checkpoint);
  std::ranges::transform(scratch_sizes(limits), scratch_.begin(),
                         [&](size_t bytes) { return backend_.allocate(bytes); });
  for (const auto& block : blocks_) {
    const BlockNeeds needs = block->needs(backend_, limits);
    states_.push_back(backend_.allocate(needs.page_bytes * pages + needs.slot_bytes * limits.spans));
  }
}

void Model::forward(const Step& step, const int32_t* last_sampled) const {
  const Pass pass{.ops = backend_,
                  .step = step,
                  .residual = {floats(kResidual), step.rows, hidden_size_},
                  .rotations = {floats(kRotations), step.rows, 2 * rope_.pairs},
                  .normed_memory = scratch_[kNormed].get(),
                  .inner_memory = scratch_[kInner].get(),
                  .projected_memory = floats(kProjected),
                  .workspace = scratch_[kWorkspace].get()};
  backend_.rope_rotations(step, rope_, pass.rotations);
  backend_.embed(step, last_sampled, *embed_tokens_->weight, 1, pass.residual);
  for (size_t i = 0; i < blocks_.size(); ++i) blocks_[i]->run(pass, states_[i].get());
}

void Model::logits(const int32_t* rows, Matrix out) const {
  const Operand input = Pass::operand_for(*lm_head_, scratch_[kNormed].get(), out.rows);
  backend_.rms_norm({floats(kResidual), out.rows, hidden_size_}, rows, norm_, input);
  backend_.linear(input, *lm_head_->weight, nullptr, out);
}

}  // namespace isobit
