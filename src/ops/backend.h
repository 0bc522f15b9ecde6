// The seam between models and hardware: a few fused ops at the level of an LLM layer. There is no graph IR.
//
// Ops run in the order of the calls, perhaps later than them. None allocates, waits or reads back, so that a forward
// pass can be captured. A row's result never depends on the other rows, on their number or on the thread count.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "ops/mixers.h"
#include "ops/mixture.h"
#include "ops/sampling.h"
#include "ops/step.h"
#include "ops/tensors.h"

namespace isobit {

struct MemoryInfo {
  size_t total;
  size_t free;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // For people: "NVIDIA H100 80GB HBM3", "CPU (AVX2, 8 threads)".
  virtual std::string description() const = 0;

  // Memory and ordering.

  virtual MemoryInfo memory() const = 0;
  virtual Buffer allocate(size_t bytes) = 0;
  // Host memory that `copy` can use without holding up the caller.
  virtual Buffer allocate_staging(size_t bytes) = 0;
  // Either side may be on the host. Staging memory is in use until a later fence has been passed.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  // Whether ops run while the caller goes on.
  virtual bool is_asynchronous() const = 0;
  // Returns a function that waits for everything issued before this call.
  virtual std::function<void()> fence() = 0;
  // Returns a function that issues the same ops as `ops`, more cheaply. Runs none of them.
  virtual std::function<void()> capture(std::function<void()> ops) = 0;

  // Layouts that the back end chooses.

  // Reads no values.
  virtual WeightPlan plan(const WeightSource& source) const = 0;
  virtual std::unique_ptr<Weight> pack(const WeightSource& source) = 0;
  // Enough for any encoding, and for any smaller operand.
  virtual size_t operand_bytes(int rows, int columns) const = 0;
  virtual size_t kv_page_bytes(const AttentionShape& shape) const = 0;
  virtual size_t delta_state_bytes(const DeltaShape& shape) const = 0;
  // A workspace holds garbage on entry: ops share one.
  virtual size_t workspace_bytes(const AttentionShape& shape, const StepLimits& limits) const = 0;
  virtual size_t workspace_bytes(const DeltaShape& shape, const StepLimits& limits) const = 0;
  virtual size_t workspace_bytes(const MixtureShape& shape, const StepLimits& limits) const = 0;

  // Ops.

  // out[r] = scale * the row of `table` for token r. The same Weight may serve as a tied output head.
  virtual void embed(const Step& step, const int32_t* last_sampled, const Weight& table, float scale, Matrix out) = 0;
  // out[r] = norm(x[rows ? rows[r] : r]). A norm with no scale passes x through unchanged.
  virtual void rms_norm(Matrix x, const int32_t* rows, const Norm& norm, Operand out) = 0;
  // residual[r] += norm(x[r]).
  virtual void add_normed(Matrix x, const Norm& norm, Matrix residual) = 0;
  // out = x W^T + bias; the bias may be null.
  virtual void linear(Operand x, const Weight& weight, const float* bias, Matrix out) = 0;
  // residual += x W^T + bias.
  virtual void linear_add(Operand x, const Weight& weight, const float* bias, Matrix residual) = 0;
  // out = activation(x Gate^T) * (x Up^T).
  virtual void linear_gated(Operand x, const Weight& gate_up, Operand out) = 0;
  virtual void mix_experts(const Mixture& layer, Matrix router_logits, Matrix residual) = 0;
  // out[r] = [cosines | sines] of token r's angles, which are computed and reduced in float64.
  virtual void rope_rotations(const Step& step, const Rope& rope, Matrix out) = 0;
  // These three may overwrite their input.
  virtual void attention(const Step& step, const Attention& layer, Matrix projected, Operand out) = 0;
  virtual void gated_delta(const Step& step, const GatedDelta& layer, Matrix projected, Operand out) = 0;
  virtual void sample(Matrix logits, const Sampling& sampling) = 0;
};

}  // namespace isobit
