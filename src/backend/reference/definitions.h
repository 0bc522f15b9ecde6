#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "ops/backend.h"

namespace isobit::reference {

using Values = std::vector<double>;

inline Values widen(const float* values, int count) { return {values, values + count}; }

inline void narrow(const Values& values, float* out) {
  for (const double value : values) *out++ = static_cast<float>(value);
}

inline double dot(const Values& a, const float* b) {
  double sum = 0;
  for (const double value : a) sum += value * *b++;
  return sum;
}

inline double sum_of_squares(const Values& values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return sum;
}

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double silu(double x) { return x * sigmoid(x); }

inline Values normed(Values x, const Norm& norm) {
  if (norm.scale == nullptr) return x;
  const double rms = std::sqrt(sum_of_squares(x) / static_cast<double>(x.size()) + norm.epsilon);
  for (size_t i = 0; i < x.size(); ++i) x[i] = x[i] / rms * norm.scale[i];
  return x;
}

struct PlainWeight final : Weight {
  std::vector<float> values;  // the parts' rows, one part after another
  Activation activation{};
};

Values product(const Values& x, const Weight& weight, int expert = 0);
Values gated_product(const Values& x, const Weight& gate_up, int expert = 0);
void mix_experts(const Mixture& layer, Matrix router_logits, Matrix residual);

size_t kv_page_bytes(const AttentionShape& shape);
void attention(const Step& step, const Attention& layer, Matrix projected, Matrix out);

size_t delta_state_bytes(const DeltaShape& shape);
void gated_delta(const Step& step, const GatedDelta& layer, Matrix projected, Matrix out);

Sample sample(std::span<const float> logits, const SampleRequest& request, const Sampling& sampling);

}  // namespace isobit::reference
