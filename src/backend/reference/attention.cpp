#include <algorithm>
#include <cmath>

#include "backend/reference/definitions.h"

namespace isobit::reference {
namespace {

Values turned(Values head, const float* rotation, int pairs) {
  for (int j = 0; j < pairs; ++j) {
    const double cosine = rotation[j];
    const double sine = rotation[pairs + j];
    const double first = head[j];
    const double second = head[pairs + j];
    head[j] = first * cosine - second * sine;
    head[pairs + j] = second * cosine + first * sine;
  }
  return head;
}

Values as_cached(Values head, const AttentionShape& shape) {
  double largest = 0;
  for (const double value : head) largest = std::max(largest, std::abs(value));
  if (!shape.fp8_cache || largest == 0) return head;
  // FP8 has three bits of mantissa, and its subnormals start 13 binades below the largest's.
  for (double& value : head) {
    const int step = std::max(std::ilogb(value), std::ilogb(largest) - 13) - 3;
    value = std::ldexp(std::nearbyint(std::ldexp(value, -step)), step);
  }
  return head;
}

}  // namespace

// A page is [token][kv head][key | value].
size_t kv_page_bytes(const AttentionShape& shape) {
  return sizeof(float) * kPageTokens * shape.kv_heads * 2 * shape.head_dim;
}

void attention(const Step& step, const Attention& layer, Matrix projected, Matrix out) {
  const AttentionShape& shape = layer.shape;
  const int dim = shape.head_dim;
  for (int row = 0; row < step.rows; ++row) {
    const Token& token = step.tokens[row];
    const int32_t* pages = step.pages + step.spans[token.span].first_page;
    const auto cached = [&](int position, int kv_head) {
      auto* page = reinterpret_cast<float*>(layer.cache + pages[position / kPageTokens] * kv_page_bytes(shape));
      return page + (position % kPageTokens * shape.kv_heads + kv_head) * 2 * dim;
    };
    const float* input = projected.row(row);
    const auto prepared = [&](int column, const Norm& norm) {
      return turned(normed(widen(input + column, dim), norm), layer.rotations.row(row), layer.rotations.columns / 2);
    };

    for (int head = 0; head < shape.kv_heads; ++head) {
      float* entry = cached(token.position, head);
      narrow(as_cached(prepared(shape.key_column() + head * dim, layer.key_norm), shape), entry);
      narrow(as_cached(widen(input + shape.value_column() + head * dim, dim), shape), entry + dim);
    }

    for (int head = 0; head < shape.heads; ++head) {
      const int kv_head = head / (shape.heads / shape.kv_heads);
      const Values query = prepared(head * shape.query_stride(), layer.query_norm);
      const int first = shape.window > 0 ? std::max(0, token.position + 1 - shape.window) : 0;
      Values scores;
      for (int key = first; key <= token.position; ++key) {
        scores.push_back(dot(query, cached(key, kv_head)) * layer.score_scale);
      }
      const double highest = std::ranges::max(scores);
      double total = 0;
      Values mixed(dim);
      for (int key = first; key <= token.position; ++key) {
        const double weight = std::exp(scores[key - first] - highest);
        const float* value = cached(key, kv_head) + dim;
        total += weight;
        for (int i = 0; i < dim; ++i) mixed[i] += weight * value[i];
      }
      for (int i = 0; i < dim; ++i) {
        mixed[i] *= (shape.gated ? sigmoid(input[head * shape.query_stride() + dim + i]) : 1) / total;
      }
      narrow(mixed, out.row(row) + head * dim);
    }
  }
}

}  // namespace isobit::reference
