// What ops read and write. Pointers are into the back end's memory, and views own nothing.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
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

enum class Activation : uint8_t { kSilu, kGeluTanh };

// Stored matrices that share an input, to be multiplied as one.
struct WeightSource {
  enum class Join : uint8_t {
    kStack,   // the outputs of the parts, side by side
    kGateUp,  // two parts of one shape, for linear_gated
  };

  // Each is [outputs, inputs], and formats may differ. Experts come one after another, each with one part or with a
  // gate and an up, and all in the shapes and formats of the first.
  std::vector<StoredTensor> parts;
  Join join = Join::kStack;
  Activation activation = Activation::kSilu;  // of the gate
  int experts = 0;                            // 0 unless this is for mix_experts
  bool exact = false;                         // multiplied as in float32, whatever the dtype

  std::span<const StoredTensor> parts_of(int expert) const {
    const size_t count = parts.size() / std::max(experts, 1);
    return std::span(parts).subspan(expert * count, count);
  }
  // These three describe one expert.
  int inputs() const { return static_cast<int>(parts.front().shape[1]); }
  int rows() const {
    int64_t total = 0;
    for (const StoredTensor& part : parts_of(0)) total += part.shape[0];
    return static_cast<int>(total);
  }
  int outputs() const { return join == Join::kGateUp ? rows() / 2 : rows(); }
};

// What packing a source would give.
struct WeightPlan {
  size_t bytes;
  std::string kernel;  // for people: "bfloat16 tensor cores, unpacked in registers"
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
