// The experts that tokens chose, kept on the host by page, like one more layer of the KV cache. So they come with a
// cached prefix, provided that the requests which ask for them share prefixes only with each other.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/batch.h"
#include "models/model.h"

namespace isobit {

class ExpertLog {
 public:
  explicit ExpertLog(const RoutingShape& shape) : shape_(shape), row_size_(size_t{1} * shape.layers * shape.top_k) {}

  // Takes every step, in order.
  void record(const Batch& batch, std::span<const int32_t> chosen);
  // Lengthens `rows`, a sequence's [position][layer][choice], to the end of its span in the step last recorded.
  void extend(std::vector<int16_t>& rows, const Batch& batch, const Span& span);

 private:
  int16_t* row_at(const Batch& batch, const Span& span, int position);

  RoutingShape shape_;
  size_t row_size_;
  std::unordered_map<int32_t, std::vector<int16_t>> pages_;
};

}  // namespace isobit
