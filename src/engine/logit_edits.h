// A sequence's penalties and biases, kept as the sparse list that the sampling op applies.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "engine/request.h"
#include "ops/sampling.h"

namespace isobit {

class LogitEdits {
 public:
  LogitEdits(const SamplingParams& sampling, std::span<const int32_t> prompt);

  // If so, a token must be on the host before the next can be sampled.
  bool depend_on_output() const { return presence_ != 0 || frequency_ != 0 || repetition_ != 1; }
  void count_output(int32_t token);
  void append_to(std::vector<LogitEdit>& out, std::span<const int32_t> forbidden) const;

 private:
  struct Entry {
    size_t index;
    float bias = 0;
    int outputs = 0;
  };

  Entry& entry(int32_t token);

  float presence_;
  float frequency_;
  float repetition_;
  std::unordered_map<int32_t, Entry> entries_;
  std::vector<LogitEdit> edits_;
};

}  // namespace isobit
