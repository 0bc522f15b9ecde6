// Weights repacked into panels, losslessly and at their stored size.
#pragma once

#include <string>
#include <vector>

#include "backend/cpu/quantized_layouts.h"
#include "backend/cpu/thread_pool.h"
#include "ops/backend.h"

namespace isobit::cpu {

// What an instruction set offers to a product.
struct VectorUnit {
  int panel_width;
  bool bf16_dot;
  ByteProducts byte_products;
};

struct PackedWeight final : Weight {
  struct Part {
    Format format;
    Inputs inputs = Inputs::kOperand;
    Layout layout;     // for Inputs::kOperand
    int first_column;  // in the stack of all parts
    int columns;       // zeros fill the last panel
    int panels;        // of one expert
    size_t panel_bytes;
    size_t offset;  // in an expert
  };

  // Only lays the weight out.
  PackedWeight(const WeightSource& source, const VectorUnit& unit, Dtype dtype);

  size_t bytes() const { return experts * expert_bytes; }
  std::string describe_kernels() const;
  void fill(const WeightSource& source, Buffer memory, ThreadPool& pool);

  std::byte* panel(const Part& part, int expert, int index) const {
    return data.get() + expert * expert_bytes + part.offset + index * part.panel_bytes;
  }
  // Writes the `inputs` weights of one output.
  void decode_column(int column, float* out) const;

  int panel_width;
  int experts;
  Activation activation;
  std::vector<Part> parts;
  size_t expert_bytes = 0;
  Buffer data;
};

}  // namespace isobit::cpu
