// The kernels behind attention.cu.
#pragma once

#include "backend/gpu/attention/cache.cuh"

namespace isobit::gpu {

// append.cu: caches the keys and values of the rows from `first_row` on.
void append_to_cache(const Device& device, const AttentionJob& job, int first_row);

// generated.cu. Unless `appended`, each span has one row, which this caches too.
size_t generated_workspace_bytes(const Device& device, const AttentionShape& shape, const StepLimits& limits);
void attend_generated(const Device& device, const AttentionJob& job, bool appended);

// widen.cu: widens the FP8 pages of one or more prompt spans, and returns the job of attending to just those spans. Its
// cache is the workspace, which holds the pages that each span sees, in order.
size_t widened_workspace_bytes(const Device& device, const AttentionShape& shape, const StepLimits& limits);
AttentionJob widen_first_prompts(const Device& device, AttentionJob job);

// prompt_portable.cu and hopper/prompt.cu
void attend_prompts_portably(const Device& device, const AttentionJob& job);
void attend_prompts_on_hopper(const Device& device, const AttentionJob& job);

}  // namespace isobit::gpu
