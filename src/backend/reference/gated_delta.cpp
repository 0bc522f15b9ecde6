#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/reference/definitions.h"

namespace isobit::reference {
namespace {

double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

Values scaled_to(double length, const double* values, int count) {
  Values head(values, values + count);
  const double factor = length / std::sqrt(sum_of_squares(head) + GatedDelta::kUnitLengthEpsilon);
  for (double& value : head) value *= factor;
  return head;
}

// `windows` is [channel][tap]: the latest inputs, oldest first.
Values convolve(const GatedDelta& layer, const float* input, double* windows) {
  const int taps = layer.shape.conv_taps;
  Values out(layer.shape.conv_channels());
  for (size_t channel = 0; channel < out.size(); ++channel) {
    double* window = windows + channel * taps;
    std::shift_left(window, window + taps, 1);
    window[taps - 1] = input[channel];
    out[channel] = silu(std::inner_product(window, window + taps, layer.conv + channel * taps, 0.0));
  }
  return out;
}

}  // namespace

// A slot is the convolution's windows, then [value head][value dim][key dim].
size_t delta_state_bytes(const DeltaShape& shape) {
  return sizeof(double) * (shape.conv_channels() * shape.conv_taps + shape.output_columns() * shape.key_dim);
}

void gated_delta(const Step& step, const GatedDelta& layer, Matrix projected, Matrix out) {
  const DeltaShape& shape = layer.shape;
  for (int row = 0; row < step.rows; ++row) {
    const Token& token = step.tokens[row];
    std::byte* slot = layer.states + step.spans[token.span].slot * delta_state_bytes(shape);
    if (token.position == 0) std::fill_n(slot, delta_state_bytes(shape), std::byte{0});
    auto* windows = reinterpret_cast<double*>(slot);
    double* memory = windows + shape.conv_channels() * shape.conv_taps;

    const float* input = projected.row(row);
    const Values convolved = convolve(layer, input, windows);
    for (int head = 0; head < shape.value_heads; ++head) {
      const double* key_head = &convolved[head / (shape.value_heads / shape.key_heads) * shape.key_dim];
      const Values query = scaled_to(1 / std::sqrt(shape.key_dim), key_head, shape.key_dim);
      const Values key = scaled_to(1, key_head + shape.key_column(), shape.key_dim);
      const double* value = &convolved[shape.value_column() + head * shape.value_dim];
      const double beta = sigmoid(input[shape.b_column() + head]);
      const double decay = std::exp(-std::exp(double{layer.a_log[head]}) *
                                    softplus(double{input[shape.a_column() + head]} + layer.dt_bias[head]));

      Values read(shape.value_dim);
      for (int v = 0; v < shape.value_dim; ++v, memory += shape.key_dim) {
        const double recalled = decay * std::inner_product(key.begin(), key.end(), memory, 0.0);
        for (int k = 0; k < shape.key_dim; ++k) memory[k] = decay * memory[k] + key[k] * beta * (value[v] - recalled);
        read[v] = std::inner_product(query.begin(), query.end(), memory, 0.0);
      }
      read = normed(read, layer.output_norm);
      for (int v = 0; v < shape.value_dim; ++v) read[v] *= silu(input[shape.z_column() + head * shape.value_dim + v]);
      narrow(read, out.row(row) + shape.output_head(head) * shape.value_dim);
    }
  }
}

}  // namespace isobit::reference
