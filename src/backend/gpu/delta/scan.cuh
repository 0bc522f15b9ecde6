// The sequential part of the chunked rule. A block carries some rows of one head's state through one span.
//
// Its first warps hold the state, two more copy solved chunks to shared memory, and the last two supply the values.
// All of them meet once for each chunk, when it has arrived and the one before is done with.
#pragma once

#include <algorithm>

#include "backend/gpu/delta/state_block.cuh"

namespace isobit::gpu::delta {

constexpr int kLoaderThreads = 2 * kWarp;
constexpr int kValueThreads = 2 * kWarp;
constexpr int kMaxStages = 4;
constexpr int kChunkBarrier = 1;

constexpr int threads_for(int pairs) { return pairs * kPairThreads + kLoaderThreads + kValueThreads; }

template <typename Math, int kPairs>
__device__ void fetch_chunk(Stage<Math, kPairs>& stage, const Chunks<Math>& chunks, const Task& task, int chunk) {
  const unsigned thread = threadIdx.x % kLoaderThreads;
  const int first_row = task.span.first_row + chunk * kChunk;
  const int count = task.span.rows - chunk * kChunk;

  constexpr int kRowPieces = QueriesAndKeys<Math>::kRowPieces;
  const uint4* vectors = chunks.queries_and_keys(task.key_head, first_row) + thread;
#pragma unroll
  for (int first = 0; first < kChunk * kRowPieces; first += kLoaderThreads) {
    const int token = first / kRowPieces + thread / kRowPieces;
    copy_async(&stage.vectors.rows[token][thread % kRowPieces], vectors + first, token < count);
  }
  const int lane = thread % kWarp;
#pragma unroll
  for (int first = 0; first < Solution<Math>::kPieces; first += kLoaderThreads / kWarp) {
    const int piece = first + thread / kWarp;
    if (piece >= Solution<Math>::kPieces) break;
    copy_async(&stage.solution[piece][lane], chunks.solution(task.head, piece, first_row + lane), lane < count);
  }
}

template <typename Math, int kPairs>
__device__ void fetch_chunks(Stage<Math, kPairs>* stages, int stage_count, const Chunks<Math>& chunks,
                             const Task& task) {
  static_assert(kMaxStages == 4);
  for (int next = 0, stage = 0; next < task.chunks() + stage_count - 1; ++next) {
    if (next >= stage_count - 1) {
      stage_count == 2 ? await_copies<0>() : stage_count == 3 ? await_copies<1>() : await_copies<2>();
      sync_some(kChunkBarrier, threads_for(kPairs));
    }
    if (next < task.chunks()) fetch_chunk(stages[stage], chunks, task, next);
    commit_copies();
    if (++stage == stage_count) stage = 0;
  }
}

// A thread takes kPairs neighbouring values of a strip of tokens in each chunk. `Values` lends it a reader of those,
// with the prefetch_token, load and get of Convolution.
template <typename Math, int kPairs, typename Values>
__device__ void supply_values(Stage<Math, kPairs>* stages, int stage_count, const Values& values, const Task& task) {
  constexpr int kStripTokens = kChunk * kSide / kValueThreads;
  constexpr int kPrefetchTokens = 3 * kChunk;
  const int thread = threadIdx.x % kValueThreads;
  const int column = thread % kSide * kPairs;
  const int strip = thread / kSide * kStripTokens;
  values.template with_reader<kPairs, kStripTokens>(task, task.first_value + column, strip == 0, [&](auto& reader) {
    auto next = reader.load(strip);
#pragma unroll 1
    for (int first = 0, stage = 0; first < task.span.rows; first += kChunk) {
      const auto inputs = next;
      if (first + kChunk < task.span.rows) next = reader.load(first + kChunk + strip);
      reader.prefetch_token(first + kPrefetchTokens + strip + thread % kStripTokens);
#pragma unroll
      for (int i = 0; i < kStripTokens; ++i) {
        float x[kPairs];
        reader.get(inputs, i, x);
        Packed<typename Math::Value, kPairs>::store(&stages[stage].values[strip + i][column], x);
      }
      // Whatever stood for tokens past the end would affect the float16 scales.
#pragma unroll 1
      for (int i = max(task.span.rows - first - strip, 0); i < kStripTokens; ++i) {
        Packed<typename Math::Value, kPairs>::store(&stages[stage].values[strip + i][column], {});
      }
      sync_warp();
      sync_some(kChunkBarrier, threads_for(kPairs));
      if (++stage == stage_count) stage = 0;
    }
  });
}

template <typename Math, int kPairs, typename Values>
__global__ void __launch_bounds__(threads_for(kPairs), 1)
    scan_chunks(const Values values, const Chunks<Math> chunks, const States states, const Span* spans,
                int heads_per_key, int stage_count) {
  extern __shared__ uint4 shared[];
  auto* mailboxes = reinterpret_cast<Mailbox*>(shared);
  auto* stages = reinterpret_cast<Stage<Math, kPairs>*>(mailboxes + kPairs);
  allow_next_kernel();
  const int head = blockIdx.y;
  const Task task{spans[blockIdx.z], head / heads_per_key, head, static_cast<int>(blockIdx.x) * kPairs * kSide};
  await_previous_kernel();
  if (threadIdx.x >= kPairs * kPairThreads + kLoaderThreads) {
    supply_values(stages, stage_count, values, task);
    return;
  }
  if (threadIdx.x >= kPairs * kPairThreads) {
    fetch_chunks(stages, stage_count, chunks, task);
    return;
  }

  StateBlock<Math, kPairs> state(mailboxes);
  if (task.span.position > 0) state.load(states, task);
  auto* out = chunks.outputs(head, task.span.first_row) + task.first_value + state.value();
#pragma unroll 1
  for (int left = task.span.rows, stage = 0; left > 0; left -= kChunk, out += kChunk * chunks.value_stride()) {
    sync_some(kChunkBarrier, threads_for(kPairs));
    state.advance(stages[stage], out, chunks.value_stride(), left);
    if (++stage == stage_count) stage = 0;
  }
  state.save(states, task);
}

template <typename Math, int kPairs>
constexpr size_t shared_bytes_for(int stages) {
  return kPairs * sizeof(Mailbox) + stages * sizeof(Stage<Math, kPairs>);
}

struct ScanShape {
  int value_heads;
  int heads_per_key;
  int spans;
  int rows;          // in all of them
  int longest_rows;  // in one
};

template <typename Math, int kPairs, typename Values>
void launch_scan(const Device& device, const Values& values, const Chunks<Math>& chunks, const States& states,
                 const Span* spans, ScanShape shape) {
  static_assert(kValueBlock % (kPairs * kSide) == 0);
  const dim3 blocks(chunks.value_stride() / (kPairs * kSide), shape.value_heads, shape.spans);
  int stages = kMaxStages;
  while (shared_bytes_for<Math, kPairs>(stages) > device.max_shared_bytes) --stages;
  launch(device, scan_chunks<Math, kPairs, Values>,
         {blocks, threads_for(kPairs), shared_bytes_for<Math, kPairs>(stages)}, values, chunks, states, spans,
         shape.heads_per_key, stages);
}

// Narrow blocks spread a lone span over the whole GPU. Wide ones do twice the work in 5/3 of the time, since they
// share each key among more warps. The bits are equal.
template <typename Math, typename Values>
void scan(const Device& device, const Values& values, const Chunks<Math>& chunks, const States& states,
          const Span* spans, ScanShape shape) {
  constexpr int kWide = kValueBlock / kSide;
  static_assert(shared_bytes_for<Math, kWide / 2>(2) <= 99 << 10, "every GPU must fit two stages");
  const auto rows_in_turn = [&](int pairs) {
    const int blocks = chunks.value_stride() / (pairs * kSide) * shape.value_heads * shape.spans;
    return std::max(shape.longest_rows, ceil_div(blocks, device.multiprocessors) * ceil_div(shape.rows, shape.spans));
  };
  const bool wide = shared_bytes_for<Math, kWide>(2) <= device.max_shared_bytes &&
                    5 * rows_in_turn(kWide) < 3 * rows_in_turn(kWide / 2);
  (wide ? launch_scan<Math, kWide, Values> : launch_scan<Math, kWide / 2, Values>)(device, values, chunks, states,
                                                                                   spans, shape);
}

}  // namespace isobit::gpu::delta
