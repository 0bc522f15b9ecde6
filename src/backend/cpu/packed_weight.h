// Weights repacked into panels, losslessly and at their stored size.
#pragma once

#include <vector>

#include "backend/cpu/layouts.h"
#include "backend/cpu/thread_pool.h"
#include "ops/backend.h"

namespace isobit::cpu {

struct PackedWeight final : Weight {
  struct Part {
    Layout layout;
    int first_column;  // in the stack of all parts
    int columns;       // zeros fill the last panel
    int panels;
    size_t panel_bytes;
    Buffer data;

    std::byte* panel(int index) const { return data.get() + index * panel_bytes; }
  };

  // `bf16_dot` allows Bf16Pairs, and so inputs rounded to bf16.
  PackedWeight(const WeightSource& source, int width, bool bf16_dot, Backend& memory, ThreadPool& pool);

  // Writes the `inputs` weights of one output.
  void decode_column(int column, float* out) const;

  int panel_width;
  std::vector<Part> parts;
};

}  // namespace isobit::cpu
