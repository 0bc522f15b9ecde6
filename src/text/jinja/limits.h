// What bounds a template's time, memory and stack, whatever it and its input say.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/error.h"

namespace isobit::jinja {

constexpr int64_t kMaxSteps = 50'000'000;
constexpr int kMaxSyntaxDepth = 128;
constexpr int kMaxChainLength = 64;  // Of look-ups, calls and filters, one upon another.
constexpr int kMaxEvaluationDepth = 1000;
constexpr int kMaxValueDepth = 300;
constexpr size_t kMaxTextBytes = size_t{64} << 20;    // Of the output, and of any one string.
constexpr size_t kMaxValueBytes = size_t{256} << 20;  // Of a list or dict with all that it holds.
constexpr int64_t kMaxRange = 100'000;                // As in Jinja's sandbox.

inline void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes) fail("the text is longer than {} MiB", kMaxTextBytes >> 20);
}

// Counts one level of recursion while it lives.
class Nesting {
 public:
  explicit Nesting(int& depth) : depth_(depth) { ++depth_; }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

}  // namespace isobit::jinja
