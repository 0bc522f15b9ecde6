#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "backend/reference/definitions.h"

namespace isobit::reference {
namespace {

double gelu_tanh(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

}  // namespace

Values product(const Values& x, const Weight& weight, int expert) {
  const float* row = static_cast<const PlainWeight&>(weight).values.data() + x.size() * expert * weight.outputs;
  Values out(weight.outputs);
  for (size_t i = 0; i < out.size(); ++i) out[i] = dot(x, row + i * x.size());
  return out;
}

Values gated_product(const Values& x, const Weight& gate_up, int expert) {
  const bool is_silu = static_cast<const PlainWeight&>(gate_up).activation == Activation::kSilu;
  const Values gate = product(x, gate_up, 2 * expert);
  Values out = product(x, gate_up, 2 * expert + 1);
  for (size_t i = 0; i < out.size(); ++i) out[i] *= is_silu ? silu(gate[i]) : gelu_tanh(gate[i]);
  return out;
}

void mix_experts(const Mixture& layer, Matrix router_logits, Matrix residual) {
  const MixtureShape& shape = layer.shape;
  for (int row = 0; row < residual.rows; ++row) {
    Values logits = widen(router_logits.row(row), shape.experts);
    std::ranges::replace_if(logits, [](double logit) { return std::isnan(logit); }, -HUGE_VAL);
    std::vector<int32_t> order(shape.experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int expert) { return logits[expert]; });
    const auto weight = [&](int rank) { return std::exp(logits[order[rank]] - logits[order[0]]); };
    double total = 0;
    for (int rank = 0; rank < (layer.renormalize ? shape.top_k : shape.experts); ++rank) total += weight(rank);

    Values sums = widen(residual.row(row), shape.hidden);
    const Values x = normed(sums, layer.norm);
    const auto add = [&](double share, const Values& output) {
      for (int i = 0; i < shape.hidden; ++i) sums[i] += share * output[i];
    };
    for (int rank = 0; rank < shape.top_k; ++rank) {
      const int expert = layer.chosen[row * shape.top_k + rank] = order[rank];
      add(weight(rank) / total, product(gated_product(x, *layer.gate_up, expert), *layer.down, expert));
    }
    if (layer.shared != nullptr) {
      add(sigmoid(router_logits.row(row)[shape.experts]), widen(layer.shared + row * shape.hidden, shape.hidden));
    }
    narrow(sums, residual.row(row));
  }
}

}  // namespace isobit::reference
