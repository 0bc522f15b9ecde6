// Attention has two forms. Prompt rows share each tile of keys (prompt.cuh); a generated row splits its keys over the
// whole GPU (generated.cu). They write the same bits to the cache.
#include "backend/gpu/attention/launches.cuh"
#include "backend/gpu/ops.h"

namespace isobit::gpu {
namespace {

// An Operand's scale spans a group of columns, so heads that share a group cannot be encoded one by one.
bool encodes_in_place(const AttentionShape& shape) { return shape.head_dim % kGroup == 0; }

// These lead the workspace.
size_t unencoded_bytes(const AttentionShape& shape, int rows) {
  return encodes_in_place(shape) ? 0 : round_up(sizeof(float) * rows * shape.output_columns(), kAlignment);
}

void attend_prompts(const Device& device, AttentionJob job) {
  while (!job.step.prompt_spans.empty()) {
    const AttentionJob round = job.layer.shape.fp8_cache ? widen_first_prompts(device, job) : job;
    (device.hopper ? attend_prompts_on_hopper : attend_prompts_portably)(device, round);
    const size_t done = round.step.prompt_spans.size();
    job.step.spans += done;
    job.step.prompt_spans = job.step.prompt_spans.subspan(done);
  }
}

}  // namespace

size_t kv_page_bytes(const Device& device, const AttentionShape& shape) {
  return with_cache_format(device, shape, [&]<typename Format>(Format) { return page_bytes<Format>(shape); });
}

size_t workspace_bytes(const Device& device, const AttentionShape& shape, const StepLimits& limits) {
  const size_t widened = shape.fp8_cache ? widened_workspace_bytes(device, shape, limits) : 0;
  return unencoded_bytes(shape, limits.rows) + std::max(widened, generated_workspace_bytes(device, shape, limits));
}

void attention(const Device& device, const Step& step, const Attention& layer, Matrix projected, Operand out) {
  const AttentionShape& shape = layer.shape;
  float* unencoded = encodes_in_place(shape) ? nullptr : reinterpret_cast<float*>(layer.workspace);
  AttentionJob job{step, layer, projected, OperandLayout(out), unencoded, shape.heads / shape.kv_heads, Window(shape)};
  job.layer.workspace += unencoded_bytes(shape, step.rows);

  const bool generated_rows_meet = step.generated_rows > step.generated_spans;
  append_to_cache(device, job, generated_rows_meet ? 0 : step.generated_rows);
  attend_generated(device, job, generated_rows_meet);
  attend_prompts(device, job);
  if (unencoded != nullptr) rms_norm(device, {unencoded, step.rows, shape.output_columns()}, nullptr, {}, out);
}

}  // namespace isobit::gpu
