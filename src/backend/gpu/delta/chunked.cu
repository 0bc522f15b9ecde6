// The op for prompt spans, in three launches: prepare every chunk, scan, then norm and gate.
#include "backend/gpu/delta/chunked.cuh"
#include "backend/gpu/delta/convolution.cuh"
#include "backend/gpu/delta/scan.cuh"

namespace isobit::gpu::delta {
namespace {

// The scan's values are convolved as it goes, by warps of their own, which saves them a trip through memory.
struct ConvolvedValues {
  Call call;
  bool usual;

  template <int kColumns, int kTokens, typename Read>
  __device__ __forceinline__ void with_reader(const Task& task, int column, bool has_first_strip, Read read) const {
    const Part part(call.layer.shape, Part::kValue, task.key_head, task.head);
    const auto run = [&](auto convolution) {
      read(convolution);
      if (has_first_strip) convolution.save_history(1);
    };
    if (usual) {
      run(Convolution<true, kColumns, kTokens>(call, task.span, part, column, task.head));
    } else {
      run(Convolution<false, kColumns, kTokens>(call, task.span, part, column, task.head));
    }
  }
};

// The norm magnifies the rounding in an output that happens to be short. With few dimensions that happens often, so
// small heads take the exact arithmetic in every dtype.
bool is_exact(const Device& device, const DeltaShape& shape) {
  constexpr int kFewestRoundedDimensions = 64;
  return device.dtype == Dtype::kFloat32 || std::min(shape.key_dim, shape.value_dim) < kFewestRoundedDimensions;
}

template <typename Math>
Chunks<Math> chunks_in(std::byte* workspace, const DeltaShape& shape, int rows) {
  return {workspace, rows, shape.key_heads, shape.value_heads, shape.value_dim};
}

template <typename Math>
void run_in(const Device& device, const Call& call, const Step& step) {
  const DeltaShape& shape = call.layer.shape;
  const Chunks<Math> chunks = chunks_in<Math>(call.layer.workspace, shape, step.rows);
  const ScanShape scan_shape{.value_heads = shape.value_heads,
                             .heads_per_key = call.heads_per_key,
                             .spans = static_cast<int>(step.prompt_spans.size()),
                             .rows = step.rows - step.generated_rows,
                             .longest_rows = std::ranges::max(step.prompt_spans, {}, &Span::rows).rows};
  prepare(device, call, step, chunks);
  scan(device, ConvolvedValues{call, is_usual(call)}, chunks, call.slots, step.spans + step.generated_spans,
       scan_shape);
  finish(device, call, step, chunks);
}

}  // namespace

bool has_chunked_form(const DeltaShape& shape) { return shape.key_dim <= kKeys; }

size_t chunked_workspace_bytes(const Device& device, const DeltaShape& shape, int rows) {
  if (!has_chunked_form(shape)) return 0;
  return is_exact(device, shape) ? chunks_in<Exact>(nullptr, shape, rows).bytes()
                                 : chunks_in<Rounded>(nullptr, shape, rows).bytes();
}

void run_chunked(const Device& device, const Call& call, const Step& step) {
  (is_exact(device, call.layer.shape) ? run_in<Exact> : run_in<Rounded>)(device, call, step);
}

}  // namespace isobit::gpu::delta
