// What ops read and write. Pointers are into the back end's memory, and views own nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "formats/format.h"

namespace isobit {

enum class Dtype : uint8_t { kAuto, kFloat32, kBfloat16, kFloat16 };

// Owns memory that is aligned to at least kAlignment and starts with unspecified contents.
using Buffer = std::shared_ptr<std::byte>;
constexpr size_t kAlignment = 256;

// Float32 activations, one row per token, with no gap between rows.
struct Matrix {
  float* data;
  int rows;
  int columns;

  constexpr float* row(int index) const { return data + int64_t{index} * columns; }
};

// The input of a matmul, in whichever layout and number type the back end wants for the weight it will meet. The op
// that computes an activation writes it in this form, so that no pass over memory is spent on converting it.
struct Operand {
  std::byte* data;  // Backend::operand_bytes(rows, columns) of them
  int rows;
  int columns;
  int encoding;  // that weight's input_encoding
};

// Stored matrices that share an input, to be multiplied as one.
struct WeightSource {
  enum class Join : uint8_t {
    kStack,   // the outputs of the parts, side by side
    kGateUp,  // two parts of one shape, for linear_gated
  };

  std::vector<StoredTensor> parts;  // each [outputs, inputs]; formats may differ
  Join join = Join::kStack;

  int inputs() const { return static_cast<int>(parts.front().shape[1]); }
  int rows() const {
    int64_t total = 0;
    for (const StoredTensor& part : parts) total += part.shape[0];
    return static_cast<int>(total);
  }
  int outputs() const { return join == Join::kGateUp ? rows() / 2 : rows(); }
};

// A matrix packed by a back end, which derives its own type from this one.
struct Weight {
  int outputs = 0;  // of the op: for kGateUp, the rows of one part
  int inputs = 0;
  int input_encoding = 0;  // has a meaning only to the back end

  virtual ~Weight() = default;
};

// y = x / sqrt(mean(x^2) + epsilon) * scale. Families that store scale - 1 add the one at load.
struct Norm {
  const float* scale = nullptr;
  float epsilon = 0;
};

}  // namespace isobit
