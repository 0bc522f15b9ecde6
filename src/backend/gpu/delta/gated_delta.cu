// Chooses a form of the op for each span.
#include <cmath>

#include "backend/gpu/delta/layer.cuh"
#include "backend/gpu/ops.h"
#include "base/error.h"

namespace isobit::gpu {

size_t delta_state_bytes(const DeltaShape& shape) { return delta::Slots(shape, nullptr).slot_floats * sizeof(float); }

// The chunked form's share comes first, and the output that awaits encoding after it.
size_t workspace_bytes(const Device& device, const DeltaShape& shape, const StepLimits& limits) {
  require(delta::recurrent_shared_bytes(shape) <= device.max_shared_bytes,
          "delta-rule heads of {} keys and {} values do not fit this GPU's shared memory; use --device cpu",
          shape.key_dim, shape.value_dim);
  const size_t unencoded_columns = delta::Output::is_direct(shape.value_dim) ? 0 : shape.output_columns();
  return delta::chunked_workspace_bytes(device, shape, limits.rows) + sizeof(float) * limits.rows * unencoded_columns;
}

void gated_delta(const Device& device, const Step& step, const GatedDelta& layer, Matrix projected, Operand out) {
  const DeltaShape& shape = layer.shape;
  std::byte* spare = layer.workspace + delta::chunked_workspace_bytes(device, shape, step.rows);
  const Matrix unencoded{reinterpret_cast<float*>(spare), step.rows, shape.output_columns()};
  const delta::Call call{.layer = layer,
                         .slots = {shape, layer.states},
                         .projected = projected,
                         .out = {OperandLayout(out), unencoded, shape},
                         .heads_per_key = shape.value_heads / shape.key_heads,
                         .query_scale = static_cast<float>(1 / std::sqrt(shape.key_dim))};

  const bool chunked = !step.prompt_spans.empty() && delta::has_chunked_form(shape);
  delta::run_recurrent(device, call, step.spans, chunked ? step.generated_spans : step.span_count());
  if (chunked) delta::run_chunked(device, call, step);
  if (!delta::Output::is_direct(shape.value_dim)) rms_norm(device, unencoded, nullptr, {}, out);
}

}  // namespace isobit::gpu
