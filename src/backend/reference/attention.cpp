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
      narrow(prepared(shape.key_column() + head * dim, layer.key_norm), cached(token.position, head));
      std::copy_n(input + shape.value_column() + head * dim, dim, cached(token.position, head) + dim);
    }

    for (int head = 0; head < shape.heads; ++head) {
      const int kv_head = head / (shape.heads / shape.kv_heads);
      const Values query = prepared(head * shape.query_stride(), layer.query_norm);
      Values scores(token.position + 1);
      for (int key = 0; key <= token.position; ++key)
        scores[key] = dot(query, cached(key, kv_head)) * layer.score_scale;
      const double highest = std::ranges::max(scores);
      double total = 0;
      Values mixed(dim);
      for (int key = 0; key <= token.position; ++key) {
        const double weight = std::exp(scores[key] - highest);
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
