// The shared memory of the kernel for generated rows, and how the cache flows through it.
#pragma once

#include "backend/gpu/attention/generated_plan.cuh"

namespace isobit::gpu {

constexpr int kGeneratedWarps = 8;

template <typename Format>
struct GeneratedShared {
  static constexpr int kKeys = GeneratedPlan<Format>::kTileKeys;
  // Warps that share a key's dimensions, since one has too few registers for two terms of a wide query.
  static constexpr int kScoreParts = Format::kScaled && Format::kGroups > 2 ? 2 : 1;

  // A tile's keys or values, and the scales of their whole page.
  struct alignas(kLineBytes) Stage {
    std::byte planes[Format::kPlanes][kKeys * Format::kRowBytes];
    float scales[kPageTokens];
  };
  static constexpr int kMostStages = sizeof(Stage::planes) > (16 << 10)    ? 3
                                     : Format::kFp8&& Format::kGroups <= 2 ? 8
                                                                           : 6;
  static constexpr int kLeastStages = kMostStages * 2 / 3;

  std::byte queries[Format::Queries::kPlanes][kUnitHeads * kGroupBytes];
  float scores[kScoreParts][kUnitHeads][kKeys + 8];
  float query_scales[kUnitHeads];
  bool ends_row;
  Stage stages[kMostStages];  // the last may be missing
};

// Copies the keys and then the values of each tile in turn. Keys from `end` on read as zeros. The whole block calls it.
template <typename Format>
class TileStream {
 public:
  using Shared = GeneratedShared<Format>;
  using Stage = Shared::Stage;

  __device__ TileStream(Shared& shared, int stages, const CachedHead<Format>& cached, int first_key, int end)
      : shared_(shared), stages_(stages), cached_(cached), key_(first_key), end_(end) {}

  // Fills all stages but the last.
  __device__ void start() {
#pragma unroll 1
    for (int slot = 0; slot < stages_ - 1; ++slot) request(shared_.stages[slot]);
  }

  __device__ const Stage& acquire() {
    if (stages_ == Shared::kMostStages) {
      await_copies<Shared::kMostStages - 2>();
    } else {
      await_copies<Shared::kLeastStages - 2>();
    }
    __syncthreads();
    free_slot_ = slot_;
    slot_ = slot_ + 1 == stages_ ? 0 : slot_ + 1;
    return shared_.stages[slot_];
  }

  // Once after each acquire, where the caller would wait for other instructions anyway.
  __device__ void refill() { request(shared_.stages[free_slot_]); }

 private:
  static constexpr int kKeys = Shared::kKeys;
  static constexpr int kRowBytes = Format::kRowBytes;
  static constexpr int kValuesOffset = Format::planes_offset(Side::kValues);

  __device__ void request(Stage& stage) {
    constexpr int kCopyKeys = kGeneratedWarps * kWarp * 16 / kRowBytes;
    const unsigned offset = threadIdx.x * 16;
    const std::byte* page = cached_.page(page_) + offset;
    const std::byte* source = page + (side_offset_ + (kKeys < kPageTokens ? key_ % kPageTokens * kRowBytes : 0));
    const int keys_left = end_ - key_ - offset / kRowBytes;
#pragma unroll
    for (int i = 0; i < Format::kPlanes * kKeys; i += kCopyKeys) {
      const int plane = i / kKeys;
      const int key = i % kKeys;
      if (key_ < end_) {
        copy_async(stage.planes[plane] + key * kRowBytes + offset, source + (plane * kPageTokens + key) * kRowBytes,
                   key < keys_left);
      }
    }
    if (Format::kScaled && key_ < end_ && offset < sizeof(stage.scales)) {
      const Side side = side_offset_ != 0 ? Side::kValues : Side::kKeys;
      copy_async(stage.scales + threadIdx.x * 4, page + Format::scales_offset(side));
    }
    commit_copies();
    key_ += side_offset_ != 0 ? kKeys : 0;
    side_offset_ ^= kValuesOffset;
    page_ = cached_.page_id(min(key_, end_ - 1));
  }

  Shared& shared_;
  int stages_;
  const CachedHead<Format>& cached_;
  unsigned key_;
  unsigned end_;
  unsigned side_offset_ = 0;
  int page_ = cached_.page_id(key_);
  int slot_ = stages_ - 1;  // the last acquired
  int free_slot_ = 0;
};

}  // namespace isobit::gpu
