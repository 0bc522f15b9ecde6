// A model is a list of blocks, each of which adds something to the residual stream.
#pragma once

#include <memory>
#include <vector>

#include "models/parameters.h"
#include "ops/backend.h"

namespace isobit {

// What a block keeps between steps: KV for a page of tokens, the same in a windowed layer, or a sequence's state.
enum class StateKind : uint8_t { kPage, kWindowPage, kSlot };

struct BlockNeeds {
  // Shared by all blocks, so the largest counts.
  int operand_columns = 0;
  int projected_columns = 0;
  size_t workspace_bytes = 0;
  StateKind state = StateKind::kSlot;
  size_t state_bytes = 0;  // for each page or slot
  // Multiplications and additions for each key that a token attends to.
  int flops_per_key = 0;
};

// What a block works with during one step.
struct Pass {
  Backend& ops;
  const Step& step;
  const Step& window_step;  // the same, with the windowed layers' page table
  Matrix residual;
  Matrix rotations;
  Matrix window_rotations;
  int32_t* chosen_experts;
  std::byte* normed_memory;
  std::byte* inner_memory;
  float* projected_memory;
  std::byte* workspace;

  // norm(residual), as the input of `consumer`.
  Operand normed(const Norm& norm, const Linear& consumer) const {
    const Operand out = operand_for(consumer, normed_memory, step.rows);
    ops.rms_norm(residual, nullptr, norm, out);
    return out;
  }

  Matrix project(const Norm& norm, const Linear& linear) const {
    const Matrix out{projected_memory, step.rows, linear.weight->outputs};
    ops.linear(normed(norm, linear), *linear.weight, linear.bias, out);
    return out;
  }

  // Where an op leaves the input of a block's last matmul.
  Operand inner(const Linear& consumer) const { return operand_for(consumer, inner_memory, step.rows); }

  // residual += norm(linear(inner)). Most families have no such norm.
  void add_to_residual(const Linear& linear, const Norm& norm = {}) const {
    if (norm.scale == nullptr) {
      ops.linear_add(inner(linear), *linear.weight, linear.bias, residual);
      return;
    }
    const Matrix out{projected_memory, step.rows, residual.columns};
    ops.linear(inner(linear), *linear.weight, linear.bias, out);
    ops.add_normed(out, norm, residual);
  }

  static Operand operand_for(const Linear& consumer, std::byte* memory, int rows) {
    return {memory, rows, consumer.weight->inputs, consumer.weight->input_encoding};
  }
};

class Block {
 public:
  virtual ~Block() = default;

  virtual BlockNeeds needs(const Backend& backend, const StepLimits& limits) const = 0;
  virtual void run(const Pass& pass, std::byte* state) const = 0;
};

using Blocks = std::vector<std::unique_ptr<Block>>;

}  // namespace isobit
