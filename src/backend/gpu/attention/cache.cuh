// The layout of the KV cache, which is the layout that the tensor cores want in shared memory.
//
// A page holds each KV head in turn. A head is [keys | values][group of 64 dimensions][term] planes, and a plane is
// [token][64 numbers], swizzled as an Operand is. Dimensions are padded with zeros to 64, 128 or 256. The float32 cache
// has two float16 terms, and ends each head with the scale of every key and then of every value. The FP8
// cache has such scales too, and one term.
#pragma once

#include "backend/gpu/attention/visible.cuh"
#include "backend/gpu/device.h"
#include "backend/gpu/operand.cuh"
#include "ops/mixers.h"
#include "ops/step.h"

namespace isobit::gpu {

constexpr int kPlaneBytes = kPageTokens * kGroupBytes;
constexpr int kLineBytes = 128;

enum class Storage : uint8_t { kBfloat, kTwoHalves, kFp8 };
enum class Side : uint8_t { kKeys, kValues };

template <int kGroupCount, Storage kStorage>
struct CacheFormat {
  static constexpr bool kFloat32 = kStorage == Storage::kTwoHalves;
  static constexpr bool kFp8 = kStorage == Storage::kFp8;
  static constexpr bool kScaled = kFloat32 || kFp8;
  static constexpr int kGroups = kGroupCount;
  static constexpr int kDim = kGroups * kGroup;
  static constexpr int kTerms = kFloat32 ? 2 : 1;
  static constexpr int kPlanes = kGroups * kTerms;  // of keys, and as many of values
  static constexpr int kRowBytes = kFp8 ? kGroup : kGroupBytes;
  static constexpr int kSideBytes = kPlanes * kPageTokens * kRowBytes;
  static constexpr int kScalesOffset = 2 * kSideBytes;
  static constexpr int kScales = 2 * kPageTokens;
  static constexpr int kHeadBytes = kScalesOffset + (kScaled ? kScales * sizeof(float) : 0);
  // What the tensor cores multiply.
  using Element = std::conditional_t<kScaled, Half, Bfloat>;
  // The format of the queries that meet this cache. Their weights have as many terms.
  using Queries = CacheFormat<kGroups, kScaled ? Storage::kTwoHalves : Storage::kBfloat>;

  static constexpr int planes_offset(Side side) { return static_cast<int>(side) * kSideBytes; }
  static constexpr int scales_offset(Side side) {
    return kScalesOffset + static_cast<int>(side) * kPageTokens * sizeof(float);
  }
  // In a plane. Two rows of FP8 share a line, and so they are swizzled alike.
  static constexpr int offset(unsigned row, int column) {
    return row * kRowBytes + (kFp8 ? column ^ (row / 2 % 4 * 16) : OperandLayout::swizzled(row, column * 2));
  }
};

template <typename Format>
constexpr size_t page_bytes(const AttentionShape& shape) {
  return size_t{Format::kHeadBytes} * shape.kv_heads;
}

template <Storage kStorage, typename Visit>
auto with_format(const AttentionShape& shape, Visit visit) {
  if (shape.head_dim <= kGroup) return visit(CacheFormat<1, kStorage>());
  if (shape.head_dim <= 2 * kGroup) return visit(CacheFormat<2, kStorage>());
  return visit(CacheFormat<kMaxHeadDim / kGroup, kStorage>());
}

// What the prompt kernels read, which is never FP8 (widen.cu).
template <typename Visit>
auto with_prompt_format(const Device& device, const AttentionShape& shape, Visit visit) {
  return device.dtype == Dtype::kFloat32 ? with_format<Storage::kTwoHalves>(shape, visit)
                                         : with_format<Storage::kBfloat>(shape, visit);
}

template <typename Visit>
auto with_cache_format(const Device& device, const AttentionShape& shape, Visit visit) {
  return shape.fp8_cache ? with_format<Storage::kFp8>(shape, visit) : with_prompt_format(device, shape, visit);
}

// The arguments of every attention kernel.
struct AttentionJob {
  Step step;
  Attention layer;
  Matrix projected;
  OperandLayout out;
  float* unencoded;  // if not null, results go here and not to `out`
  int group_heads;   // query heads for each KV head
  Window window;

  __device__ const float* query(int row, int head) const {
    return projected.row(row) + head * layer.shape.query_stride();
  }
};

// One KV head of one sequence.
template <typename Format>
class CachedHead {
 public:
  __device__ CachedHead(const AttentionJob& job, const Span& span, int kv_head)
      : pages_(job.step.pages + span.first_page),
        start_(job.layer.cache + kv_head * Format::kHeadBytes),
        page_bytes_(job.layer.shape.kv_heads * Format::kHeadBytes) {}

  __device__ int page_id(unsigned position) const { return pages_[position / kPageTokens]; }
  __device__ std::byte* page(int id) const { return start_ + int64_t{id} * page_bytes_; }
  __device__ std::byte* page_of(int position) const { return page(page_id(position)); }

 private:
  const int32_t* pages_;
  std::byte* start_;
  int page_bytes_;
};

}  // namespace isobit::gpu
