// The ops of Backend, as this back end's files implement them.
#pragma once

#include <memory>

#include "backend/gpu/device.h"
#include "backend/gpu/uploader.h"
#include "backend/gpu/weights.h"
#include "ops/backend.h"

namespace isobit::gpu {

// weight_plan.cu
int input_encoding(Dtype dtype, const WeightSource& source);
std::vector<Segment> plan_segments(Dtype dtype, const WeightSource& source);
WeightPlan plan(const Device& device, const WeightSource& source);

// weights.cu
std::unique_ptr<Weight> pack(const Device& device, Uploader& uploader, const WeightSource& source);
void embed(const Device& device, const Step& step, const int32_t* last_sampled, const Weight& table, float scale,
           Matrix out);

// The architecture that this GPU's kernels were compiled for, such as 90; 0 if the build has none for it.
int compiled_architecture();

// rows.cu
size_t operand_bytes(int rows, int columns);
void rms_norm(const Device& device, Matrix x, const int32_t* rows, const Norm& norm, Operand out);
void add_normed(const Device& device, Matrix x, const Norm& norm, Matrix residual);
void rope_rotations(const Device& device, const Step& step, const Rope& rope, Matrix out);

// matmul/
void linear(const Device& device, Operand x, const Weight& weight, const float* bias, Matrix out);
void linear_add(const Device& device, Operand x, const Weight& weight, const float* bias, Matrix residual);
void linear_gated(const Device& device, Operand x, const Weight& gate_up, Operand out);

// mixture.cu
size_t workspace_bytes(const MixtureShape& shape, const StepLimits& limits);
void mix_experts(const Device& device, const Mixture& layer, Matrix router_logits, Matrix residual);

// attention/
size_t kv_page_bytes(const Device& device, const AttentionShape& shape);
size_t workspace_bytes(const Device& device, const AttentionShape& shape, const StepLimits& limits);
void attention(const Device& device, const Step& step, const Attention& layer, Matrix projected, Operand out);

// delta/
size_t delta_state_bytes(const DeltaShape& shape);
size_t workspace_bytes(const Device& device, const DeltaShape& shape, const StepLimits& limits);
void gated_delta(const Device& device, const Step& step, const GatedDelta& layer, Matrix projected, Operand out);

// sample.cu
void sample(const Device& device, Matrix logits, const Sampling& sampling);

}  // namespace isobit::gpu
