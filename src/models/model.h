// A decoder: an embedding, a family's blocks and an output head, over buffers that are made once.
#pragma once

#include <vector>

#include "models/block.h"

namespace isobit {

struct ModelNeeds {
  size_t scratch_bytes = 0;
  size_t page_bytes = 0;  // over all layers
  size_t slot_bytes = 0;
  int64_t flops_per_key = 0;
};

class Model {
 public:
  // Checks every tensor's name and shape, but reads only the small ones.
  Model(Checkpoint& checkpoint, Backend& backend);

  const Parameters& parameters() const { return parameters_; }
  const Linear& embedding() const { return *embed_tokens_; }
  const Linear& head() const { return *lm_head_; }
  ModelNeeds needs(const StepLimits& limits) const;

  // Reads the matrices, and makes room for `pages` pages and a slot for each span.
  void load(Checkpoint& checkpoint, const StepLimits& limits, int pages);

  void forward(const Step& step, const int32_t* last_sampled) const;
  // The logits of some rows of the last forward pass.
  void logits(const int32_t* rows, Matrix out) const;

 private:
  enum Scratch : uint8_t { kResidual, kRotations, kNormed, kInner, kProjected, kWorkspace, kScratchCount };

  std::array<size_t, kScratchCount> scratch_sizes(const StepLimits& limits) const;
  float* floats(Scratch which) const { return reinterpret_cast<float*>(scratch_[which].get()); }

  Backend& backend_;
  Parameters parameters_;
  int hidden_size_;
  Rope rope_{};
  const Linear* embed_tokens_;
  Blocks blocks_;
  Norm norm_;
  const Linear* lm_head_;

  std::array<Buffer, kScratchCount> scratch_;
  std::vector<Buffer> states_;  // one for each block
};

}  // namespace isobit
