// The layout of the KV cache, which is the layout that the tensor cores want in shared memory.
//
// A page holds each KV head in turn. A head is [keys | values][group of 64 dimensions][term] planes, and a plane is
// [token][64 numbers], swizzled as an Operand is. Dimensions are padded with zeros to 64, 128 or 256. The float32 cache
// has two float16 terms, and ends each head with the scale of every key and then of every value.
#pragma once

#include "backend/gpu/device.h"
#include "backend/gpu/operand.cuh"
#include "ops/mixers.h"
#include "ops/step.h"

namespace isobit::gpu {

constexpr int kPlaneBytes = kPageTokens * kGroupBytes;
constexpr int kLineBytes = 128;

template <int kGroupCount, bool kIsFloat32>
struct CacheFormat {
  static constexpr bool kFloat32 = kIsFloat32;
  static constexpr int kGroups = kGroupCount;
  static constexpr int kDim = kGroups * kGroup;
  static constexpr int kTerms = kFloat32 ? 2 : 1;
  static constexpr int kPlanes = kGroups * kTerms;  // of keys, and as many of values
  static constexpr int kScalesOffset = 2 * kPlanes * kPlaneBytes;
  static constexpr int kScales = 2 * kPageTokens;
  static constexpr int kHeadBytes = kScalesOffset + (kFloat32 ? kScales * sizeof(float) : 0);
  using Element = std::conditional_t<kFloat32, Half, Bfloat>;
};

template <typename Visit>
auto with_cache_format(const Device& device, const AttentionShape& shape, Visit visit) {
  const auto by_dtype = [&]<int kGroups>() {
    return device.dtype == Dtype::kFloat32 ? visit(CacheFormat<kGroups, true>()) : visit(CacheFormat<kGroups, false>());
  };
  if (shape.head_dim <= kGroup) return by_dtype.template operator()<1>();
  if (shape.head_dim <= 2 * kGroup) return by_dtype.template operator()<2>();
  return by_dtype.template operator()<kMaxHeadDim / kGroup>();
}

// The arguments of every attention kernel.
struct AttentionJob {
  Step step;
  Attention layer;
  Matrix projected;
  OperandLayout out;
  float* unencoded;  // if not null, results go here and not to `out`
  int group_heads;   // query heads for each KV head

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
