// A decoder: an embedding, a family's blocks and an output head, over buffers that are made once.
#pragma once

#include <vector>

#include "models/block.h"

namespace isobit {

// The bytes of each kind of state are sums over the layers.
struct ModelNeeds {
  size_t scratch_bytes = 0;
  size_t page_bytes = 0;         // in layers that see the whole sequence
  size_t window_page_bytes = 0;  // in layers that see only `window` keys, the token's own included
  size_t slot_bytes = 0;
  int window = 0;
  int64_t flops_per_key = 0;
  int64_t window_flops_per_key = 0;
};

struct StateCounts {
  int pages = 0;
  int window_pages = 0;
  int slots = 0;
};

// What the matrices cost a step, as stored. The embedding counts only as a tied head.
struct WeightCost {
  size_t common_bytes = 0;    // read in every step
  size_t expert_bytes = 0;    // of all the routed experts
  int64_t active_values = 0;  // that one token meets in the layers
  int64_t head_values = 0;
};

// All 0 in a dense model.
struct RoutingShape {
  int layers = 0;  // that have experts
  int experts = 0;
  int top_k = 0;
};

class Model {
 public:
  // Checks every tensor's name and shape, but reads none.
  Model(Checkpoint& checkpoint, Backend& backend, const ModelOptions& options = {});

  const Parameters& parameters() const { return parameters_; }
  ModelNeeds needs(const StepLimits& limits) const;
  WeightCost weight_cost() const;
  const RoutingShape& routing() const { return routing_; }

  // Reads the weights, and makes room for the state.
  void load(Checkpoint& checkpoint, const StepLimits& limits, const StateCounts& counts);

  // Windowed layers look pages up in `window_pages`, at the same offsets as in Step::pages; if null, in that.
  void forward(const Step& step, const int32_t* last_sampled, const int32_t* window_pages = nullptr) const;
  // The logits of some rows of the last forward pass.
  void logits(const int32_t* rows, Matrix out) const;
  // On the device: [RoutingShape::layers][the last forward pass's rows][top_k], best first.
  const int32_t* chosen_experts() const { return reinterpret_cast<const int32_t*>(scratch_[kChosen].get()); }

  // Copies one page, window page or slot over another, in every layer, in order with the ops.
  void copy_state(StateKind kind, int to, int from) const;

 private:
  enum Scratch : uint8_t {
    kResidual,
    kRotations,
    kWindowRotations,
    kNormed,
    kInner,
    kProjected,
    kWorkspace,
    kChosen,
    kScratchCount
  };

  struct State {
    StateKind kind;
    size_t bytes;  // of one page or slot
    Buffer memory;
  };

  Rope upload(const RopeConfig& rope);
  std::array<size_t, kScratchCount> scratch_sizes(const StepLimits& limits) const;
  float* floats(Scratch which) const { return reinterpret_cast<float*>(scratch_[which].get()); }

  Backend& backend_;
  Parameters parameters_;
  int hidden_size_;
  int window_;
  float embedding_scale_;
  RoutingShape routing_;
  Rope rope_;
  Rope window_rope_;
  const Linear* embed_tokens_;
  Blocks blocks_;
  Norm norm_;
  const Linear* lm_head_;

  std::array<Buffer, kScratchCount> scratch_;
  std::vector<State> states_;  // one for each block
};

}  // namespace isobit
