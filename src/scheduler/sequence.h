// The scheduler's record of one choice of a request.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "scheduler/plan.h"

namespace isobit {

struct Sequence : SequenceSpec {
  enum class Stage : uint8_t { kWaiting, kRunning, kComputed };

  Stage stage = Stage::kWaiting;
  std::vector<int32_t> output;  // as far as the host knows it
  int length = 0;               // counts a token that is still being sampled
  int computed = 0;             // rows planned since it was last admitted, or found in the cache then
  int reached = 0;              // the end of the furthest work ever planned

  // While it runs.
  int32_t slot = 0;
  std::vector<int32_t> pages;
  std::vector<int32_t> window_pages;
  int first_window_page = 0;  // those before it have been let go
  int cached_pages = 0;       // so many of `pages` are in the prefix tree
  // Where later prompts are likely to part from this one, in ascending order: the state there is worth keeping.
  std::vector<int> landmarks;

  int prompt_tokens() const { return static_cast<int>(prompt.size()); }
  int known_tokens() const { return prompt_tokens() + static_cast<int>(output.size()); }
  // The last token generated is never computed.
  int most_tokens() const { return prompt_tokens() + std::max(max_new_tokens - 1, 0); }
  bool is_decoding() const { return computed >= prompt_tokens() && computed + 1 == length; }
  bool can_fork_from(const Sequence& other) const { return reached == 0 && prompt.data() == other.prompt.data(); }
};

struct ByRank {
  bool operator()(const Sequence* left, const Sequence* right) const {
    return std::tie(left->priority, left->id) < std::tie(right->priority, right->id);
  }
};

}  // namespace isobit
