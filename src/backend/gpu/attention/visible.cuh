// The keys that a query sees. Nothing else knows that attention is causal, or that it may have a window.
#pragma once

#include <algorithm>
#include <limits>

#include "base/sizes.h"
#include "ops/mixers.h"
#include "ops/step.h"

namespace isobit::gpu {

struct VisibleKeys {
  int end;
  int most;

  constexpr int begin() const { return std::max(0, end - most); }
  constexpr bool has(int key) const { return static_cast<unsigned>(end - 1 - key) < static_cast<unsigned>(most); }
  constexpr bool has_all(int first_key, int count) const { return first_key + count <= end && end - first_key <= most; }
};

// Entries of a sequence's page table.
struct PageRange {
  int first;
  int end;

  constexpr int count() const { return end - first; }
};

class Window {
 public:
  constexpr explicit Window(const AttentionShape& shape)
      : keys_(shape.window > 0 ? shape.window : std::numeric_limits<int>::max()) {}

  constexpr VisibleKeys from(int position) const { return {position + 1, keys_}; }

  // The pages that any of these positions sees.
  constexpr PageRange pages(int first_position, int last_position) const {
    return {from(first_position).begin() / kPageTokens, ceil_div(from(last_position).end, kPageTokens)};
  }
  constexpr PageRange pages(const Span& span) const { return pages(span.position, span.position + span.rows - 1); }

  // Of any span.
  constexpr int most_pages(const StepLimits& limits) const {
    const int keys = std::min(keys_, limits.context) + limits.rows;
    return std::min(ceil_div(keys, kPageTokens) + 1, ceil_div(limits.context, kPageTokens));
  }

 private:
  int keys_;
};

}  // namespace isobit::gpu
