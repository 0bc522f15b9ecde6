// The arguments of a mixture of experts. backend/reference defines it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/tensors.h"

namespace isobit {

constexpr int kMaxExperts = 1024;
constexpr int kMaxChosenExperts = 32;

struct MixtureShape {
  int hidden;
  int width;    // of an expert
  int experts;  // at most kMaxExperts
  int top_k;    // at most kMaxChosenExperts, and at most `experts`
};

// Each row takes the top_k experts with the highest router logits; of a tie, the lower id, and NaN counts as lowest.
// Their shares are a softmax over the chosen logits if `renormalize`, or else over all. In the order chosen, best
// first, the row gains share * down(activation(gate(x)) * up(x)), with x = norm(row), and last of all the shared
// expert's part.
struct Mixture {
  MixtureShape shape;
  bool renormalize;
  Norm norm;
  const Weight* gate_up;
  const Weight* down;
  // A shared expert's output as [rows][hidden], or null. It is multiplied by the sigmoid of one more router logit.
  const float* shared;
  int32_t* chosen;  // receives [rows][top_k]
  std::byte* workspace;
};

}  // namespace isobit
