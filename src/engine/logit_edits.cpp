#include "engine/logit_edits.h"

#include <cmath>

namespace isobit {

LogitEdits::LogitEdits(const SamplingParams& sampling, std::span<const int32_t> prompt)
    : presence_(sampling.presence_penalty),
      frequency_(sampling.frequency_penalty),
      repetition_(sampling.repetition_penalty) {
  for (const auto& [token, bias] : sampling.logit_bias) {
    Entry& biased = entry(token);
    biased.bias = edits_[biased.index].offset = bias;
  }
  // As in vLLM, the repetition penalty counts the prompt too, and the other two count only the output.
  if (repetition_ == 1) return;
  for (const int32_t token : prompt) {
    const size_t index = entry(token).index;
    edits_[index].repetition = repetition_;
  }
}

LogitEdits::Entry& LogitEdits::entry(int32_t token) {
  const auto [found, added] = entries_.try_emplace(token, Entry{.index = edits_.size()});
  if (added) edits_.push_back({.token = token, .repetition = 1, .offset = 0});
  return found->second;
}

void LogitEdits::count_output(int32_t token) {
  if (!depend_on_output()) return;
  Entry& seen = entry(token);
  ++seen.outputs;
  edits_[seen.index].repetition = repetition_;
  edits_[seen.index].offset = seen.bias - presence_ - frequency_ * static_cast<float>(seen.outputs);
}

void LogitEdits::append_to(std::vector<LogitEdit>& out, std::span<const int32_t> forbidden) const {
  const size_t first = out.size();
  out.insert(out.end(), edits_.begin(), edits_.end());
  for (const int32_t token : forbidden) {
    if (const auto found = entries_.find(token); found != entries_.end()) {
      out[first + found->second.index].offset = -INFINITY;
    } else {
      out.push_back({.token = token, .repetition = 1, .offset = -INFINITY});
    }
  }
}

}  // namespace isobit
