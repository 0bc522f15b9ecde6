// Sampling, with one team of threads for each row: a cluster of blocks, or a lone block. Probabilities are integers, so
// their sums do not depend on any order, and top-k and top-p find their bounds by histograms, with no sort.
#include <cfloat>

#include "backend/gpu/math.cuh"
#include "backend/gpu/ops.h"

namespace isobit::gpu {
namespace {

constexpr int kThreads = 1024;
using Mass = unsigned long long;

__device__ int team_blocks() { return gridDim.x; }
__device__ int team_threads() { return team_blocks() * kThreads; }
__device__ int team_thread() { return blockIdx.x * kThreads + threadIdx.x; }

template <typename T, typename Combine>
__device__ T team_reduce(T value, Combine combine) {
  __shared__ T of_block;
  value = block_reduce<kThreads>(value, combine);
  if (threadIdx.x == 0) of_block = value;
  sync_cluster();
  const T own = in_cluster_block(of_block, threadIdx.x % team_blocks());
  value = shuffle(own, 0);
  for (int block = 1; block < team_blocks(); ++block) value = combine(value, shuffle(own, block));
  sync_cluster();
  return value;
}

template <typename T>
__device__ T team_sum(T value) {
  return team_reduce(value, [](T a, T b) { return a + b; });
}

// A logit and its id as one number: higher logits first, then lower ids. No token's is 0.
using Standing = unsigned long long;

__device__ Standing standing_of(float logit, int id) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);
  return Standing{bits >> 31 != 0 ? ~bits : bits | 0x80000000} << 32 | ~static_cast<uint32_t>(id);
}

__device__ int id_of(Standing standing) { return static_cast<int>(~static_cast<uint32_t>(standing)); }

struct Better {
  __device__ Standing operator()(Standing a, Standing b) const { return a > b ? a : b; }
};

// The sum over all earlier threads.
__device__ Mass block_sum_before(Mass value, Mass& total) {
  __shared__ Mass of_warp[kThreads / kWarp];
  const int lane = threadIdx.x % kWarp;
  const auto scan = [&](Mass sum) {
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const Mass earlier = shuffle(sum, max(lane - distance, 0));
      if (lane >= distance) sum += earlier;
    }
    return sum;
  };
  const Mass through_lane = scan(value);
  __syncthreads();
  if (lane == kWarp - 1) of_warp[threadIdx.x / kWarp] = through_lane;
  __syncthreads();
  const Mass through_warp = scan(of_warp[lane]);
  total = shuffle(through_warp, kWarp - 1);
  return shuffle(through_warp - of_warp[lane], threadIdx.x / kWarp) + through_lane - value;
}

struct Crossing {
  int thread;
  Mass rest;  // of the target, after the earlier threads' values
};

// The first thread at which the running sum of `value` exceeds target(total).
template <typename Target>
__device__ Crossing find_crossing(Mass value, Target target) {
  __shared__ Crossing crossing;
  Mass total;
  const Mass before = block_sum_before(value, total);
  const Mass goal = min(target(total), total - 1);
  if (before <= goal && goal < before + value) crossing = {static_cast<int>(threadIdx.x), goal - before};
  __syncthreads();
  return crossing;
}

// A row whose runs of four ids are dealt out to the team's threads in turn. A batch of runs is loaded at once.
struct Row {
  static constexpr int kRun = 4;
  static constexpr int kBatch = 4 * kRun;

  float* logits;
  int size;
  const uint32_t* mask = nullptr;  // the tokens that it forbids read as -infinity

  __device__ float at(int id) const { return mask == nullptr || mask_allows(mask, id) ? logits[id] : -INFINITY; }

  static __device__ int id_at(int thread, int index) {
    return (index / kRun * team_threads() + thread) * kRun + index % kRun;
  }

  // Calls visit(logits, index of the first among this thread's). Past the end, logits are -infinity.
  template <typename Visit>
  __device__ void for_each_batch(Visit visit) const {
    for (int first = 0; id_at(0, first) < size; first += kBatch) {
      float batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; i += kRun) {
        const int id = id_at(team_thread(), first + i);
        if (size % kRun == 0 && id < size) {
          const float4 run = *reinterpret_cast<const float4*>(logits + id);
          batch[i] = run.x, batch[i + 1] = run.y, batch[i + 2] = run.z, batch[i + 3] = run.w;
        } else {
#pragma unroll
          for (int j = 0; j < kRun; ++j) batch[i + j] = id + j < size ? logits[id + j] : -INFINITY;
        }
      }
      if (mask != nullptr) apply_mask(batch, first);
      visit(batch, first);
    }
  }

  template <typename Visit>
  __device__ void for_each(Visit visit) const {
    for_each_batch([&](const float (&batch)[kBatch], int first) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(batch[i], id_at(team_thread(), first + i));
    });
  }

  // Stores change(logit) for each token, which makes the mask part of the row.
  template <typename Change>
  __device__ void rewrite(Change change) const {
    sync_cluster();
    for (int id = team_thread(); id < size; id += team_threads()) logits[id] = change(at(id));
    sync_cluster();
  }

 private:
  __device__ void apply_mask(float (&batch)[kBatch], int first) const {
#pragma unroll
    for (int i = 0; i < kBatch; i += kRun) {
      const int id = id_at(team_thread(), first + i);
      const uint32_t bits = id < size ? mask[id / 32] >> id % 32 : 0;
#pragma unroll
      for (int j = 0; j < kRun; ++j) batch[i + j] = mask_allows(&bits, j) ? batch[i + j] : -INFINITY;
    }
  }
};

struct Summary {
  Standing own_best;  // among this thread's ids
  int best;
  float highest;
  float log_total;  // of exp(logit - highest)

  __device__ float logprob(float logit) const { return logit - highest - log_total; }
};

__device__ Summary summarize(const Row& row) {
  float highest = -FLT_MAX;
  float total = 0;
  int best = Row::id_at(team_thread(), 0);
  row.for_each_batch([&](const float (&batch)[Row::kBatch], int first) {
    float top = highest;
    for (const float logit : batch) top = fmaxf(top, logit);
    if (top > highest) {
      total *= expf(highest - top);
      highest = top;
#pragma unroll
      for (int i = Row::kBatch - 1; i >= 0; --i) best = batch[i] == top ? Row::id_at(team_thread(), first + i) : best;
    }
    float sum = 0;
    for (const float logit : batch) sum += __expf(logit - highest);
    total += sum;
  });
  Summary summary{.own_best = best < row.size ? standing_of(highest, best) : 0};
  summary.best = id_of(team_reduce(summary.own_best, Better()));
  summary.highest = row.at(summary.best);
  summary.log_total = logf(team_sum(total * expf(highest - summary.highest)));
  return summary;
}

// Each round takes the best of the threads' bests. Each block then finds that thread's next.
__device__ void list_top(const Row& row, const Summary& summary, int count, Sample& out) {
  Standing own = summary.own_best;
  for (int place = 0; place < count; ++place) {
    const Standing taken = team_reduce(own, Better());
    const int id = id_of(taken);
    if (team_thread() == 0) out.top[place] = {id, summary.logprob(row.logits[id])};
    const int owner = id / Row::kRun % team_threads();
    Standing next = 0;
    for (int index = threadIdx.x; Row::id_at(owner, index) < row.size; index += kThreads) {
      const Standing standing = standing_of(row.logits[Row::id_at(owner, index)], Row::id_at(owner, index));
      if (standing < taken) next = max(next, standing);
    }
    next = block_reduce<kThreads>(next, Better());
    if (team_thread() == owner) own = next;
  }
}

// How far a token is below the best, after temperature, in fixed point. Tokens deeper than 32 nats weigh nothing.
using Depth = uint32_t;
constexpr int kDepthBits = 30;
constexpr float kDepthPerNat = 1 << (kDepthBits - 5);
constexpr Depth kDeepest = (1U << kDepthBits) - 1;

__device__ Mass mass_at(Depth depth) { return __float2ull_rz(__expf(depth * (-1 / kDepthPerNat)) * 0x1p40F); }

struct Depths {
  Row row;
  float highest;
  float scale;

  __device__ Depth of(float logit) const { return __float2uint_rz((highest - logit) * scale); }

  template <typename Visit>
  __device__ void for_each(Depth limit, Visit visit) const {
    row.for_each([&](float logit, int id) {
      if (of(logit) <= limit) visit(of(logit), id);
    });
  }
};

// A block's tokens within a limit, once they are few enough for shared memory. They are in no particular order.
struct Shortlist {
  static constexpr int kCapacity = 4096;

  Depth depths[kCapacity];
  int ids[kCapacity];
  int size;
};

// A bin is two words, since 64-bit atomics on shared memory are loops.
struct Bins {
  uint32_t low[kThreads];
  uint32_t high[kThreads];
};

class Drawer {
 public:
  __device__ Drawer(const Depths& all, Shortlist& shortlist, Bins& bins)
      : all_(all), shortlist_(shortlist), bins_(bins) {}

  __device__ void keep_within(Depth limit) { limit_ = min(limit_, limit); }

  __device__ bool keeps(float logit) const { return all_.of(logit) <= limit_; }

  // Makes later passes cheap if few tokens are within the limit.
  __device__ void try_shortlist() {
    if (listed_) return;
    __syncthreads();
    if (threadIdx.x == 0) shortlist_.size = 0;
    __syncthreads();
    all_.for_each(limit_, [&](Depth depth, int id) {
      const int place = atomicAdd(&shortlist_.size, 1);
      if (place < Shortlist::kCapacity) shortlist_.depths[place] = depth, shortlist_.ids[place] = id;
    });
    __syncthreads();
    listed_ = shortlist_.size <= Shortlist::kCapacity;
  }

  // Keeps the shallowest tokens whose weights exceed target(their total), with their ties.
  template <typename Weigh, typename Target>
  __device__ void keep_until(Weigh weigh, Target target) {
    Depth low = 0;
    Mass rest = 0;
    for (int shift = kDepthBits - kBinBits; shift >= 0; shift -= kBinBits) {
      const Mass bin = histogram([&](Depth depth, int /*id*/, auto add) {
        if (depth >= low) add((depth - low) >> shift, weigh(depth));
      });
      const bool first = shift == kDepthBits - kBinBits;
      const Crossing crossing = find_crossing(bin, [&](Mass total) { return first ? target(total) : rest; });
      low += crossing.thread << shift;
      rest = crossing.rest;
      keep_within(low + (1U << shift) - 1);
      if (first) try_shortlist();
    }
  }

  // Finds the stretch of ids where the cumulative probability crosses, then the id within it.
  __device__ int draw(double uniform) const {
    const int shift = max(7, 32 - __clz(all_.row.size - 1) - kBinBits);
    const Mass stretch = listed_ ? histogram([&](Depth depth, int id, auto add) { add(id >> shift, mass_at(depth)); })
                                 : stretch_masses(shift);
    const Crossing coarse = find_crossing(stretch, [&](Mass total) { return static_cast<Mass>(uniform * total); });
    const int first = coarse.thread << shift;
    Mass own = 0;
    if (threadIdx.x < 1 << shift && first + threadIdx.x < all_.row.size) {
      own = kept_mass(all_.row.at(first + threadIdx.x));
    }
    return first + find_crossing(own, [&](Mass) { return coarse.rest; }).thread;
  }

 private:
  static constexpr int kBinBits = 10;
  static_assert(1 << kBinBits == kThreads && kDepthBits % kBinBits == 0);

  __device__ Mass kept_mass(float logit) const { return keeps(logit) ? mass_at(all_.of(logit)) : 0; }

  // Lets `fill` add to bins, and returns the team's total of this thread's bin.
  template <typename Fill>
  __device__ Mass sum_into_bins(Fill fill) const {
    uint32_t* low = bins_.low;
    uint32_t* high = bins_.high;
    low[threadIdx.x] = high[threadIdx.x] = 0;
    __syncthreads();
    fill([&](int bin, Mass mass) {
      if (mass == 0) return;
      const auto part = static_cast<uint32_t>(mass);
      const uint32_t carried = (mass >> 32) + (atomicAdd(&low[bin], part) > ~part ? 1 : 0);
      if (carried != 0) atomicAdd(&high[bin], carried);
    });
    sync_cluster();
    Mass sum = 0;
    for (int block = 0; block < team_blocks(); ++block) {
      const Bins& bins = in_cluster_block(bins_, block);
      sum += Mass{bins.high[threadIdx.x]} << 32 | bins.low[threadIdx.x];
    }
    sync_cluster();
    return sum;
  }

  template <typename Visit>
  __device__ Mass histogram(Visit visit) const {
    return sum_into_bins([&](auto add) {
      if (!listed_) return all_.for_each(limit_, [&](Depth depth, int id) { visit(depth, id, add); });
      for (int i = threadIdx.x; i < shortlist_.size; i += kThreads) {
        if (shortlist_.depths[i] <= limit_) visit(shortlist_.depths[i], shortlist_.ids[i], add);
      }
    });
  }

  // A warp's runs are 128 ids in a row, which lie in one stretch.
  __device__ Mass stretch_masses(int shift) const {
    return sum_into_bins([&](auto add) {
      all_.row.for_each_batch([&](const float (&batch)[Row::kBatch], int first) {
#pragma unroll
        for (int i = 0; i < Row::kBatch; i += Row::kRun) {
          const Mass mass = lane_sum(kept_mass(batch[i]) + kept_mass(batch[i + 1]) + kept_mass(batch[i + 2]) +
                                     kept_mass(batch[i + 3]));
          if (threadIdx.x % kWarp == 0) add(Row::id_at(team_thread(), first + i) >> shift, mass);
        }
      });
    });
  }

  Depths all_;
  Shortlist& shortlist_;
  Bins& bins_;
  Depth limit_ = kDeepest;
  bool listed_ = false;
};

// For processed logprobs, leaves in the row the logits that it drew from.
__device__ int pick(const Row& row, const Summary& summary, const SampleRequest& request) {
  __shared__ Shortlist shortlist;
  __shared__ Bins bins;
  if (request.temperature == 0 || !isfinite(summary.highest)) {
    if (request.processed_logprobs) row.rewrite([](float logit) { return logit; });
    return summary.best;
  }
  Drawer drawer({row, summary.highest, fminf(kDepthPerNat / request.temperature, FLT_MAX)}, shortlist, bins);
  if (request.min_p > 0) drawer.keep_within(__float2uint_rz(-logf(request.min_p) * kDepthPerNat));
  if (request.top_k > 0)
    drawer.keep_until([](Depth) { return Mass{1}; }, [&](Mass) { return Mass(request.top_k - 1); });
  if (request.top_p < 1) {
    drawer.keep_until(
        [](Depth depth) { return mass_at(depth); },
        [&](Mass total) { return static_cast<Mass>(fmax(ceil(double{request.top_p} * total), 1.0)) - 1; });
  }
  const int id = drawer.draw(request.uniform);
  if (request.processed_logprobs) {
    row.rewrite(
        [&](float logit) { return drawer.keeps(logit) ? (logit - summary.highest) / request.temperature : -INFINITY; });
  }
  return id;
}

// Edits go into the row for the pick. Meanwhile each holds the raw logit, which is then put back.
__device__ int pick_after_edits(const Row& row, const Summary& raw, const SampleRequest& request, LogitEdit* edits) {
  const auto for_each_edit = [&](auto change) {
    if (request.edits == 0) return;
    sync_cluster();
    for (int i = team_thread(); i < request.edits; i += team_threads()) change(edits[i], row.logits[edits[i].token]);
    sync_cluster();
  };
  for_each_edit([](LogitEdit& edit, float& logit) {
    const float edited = edit.apply(logit);
    edit.offset = logit;
    logit = edited;
  });
  const int id = pick(row, request.edits > 0 || row.mask != nullptr ? summarize(row) : raw, request);
  if (!request.processed_logprobs) for_each_edit([](const LogitEdit& edit, float& logit) { logit = edit.offset; });
  return id;
}

__global__ void __launch_bounds__(kThreads) sample_rows(Matrix logits, Sampling sampling) {
  await_previous_kernel();
  const Row row{logits.row(blockIdx.y), logits.columns};
  const SampleRequest request = sampling.requests[blockIdx.y];
  Sample& out = sampling.samples[blockIdx.y];

  Summary summary = summarize(row);
  const bool sound = !isnan(summary.log_total);
  int id = max(request.given, 0);
  if (request.given == kNoToken && sound) {
    const Row allowed{row.logits, row.size, sampling.mask_of(request)};
    id = pick_after_edits(allowed, summary, request, sampling.edits + request.first_edit);
    if (request.processed_logprobs) summary = summarize(row);
  }
  const float chosen = row.logits[id];
  if (team_thread() == 0) {
    out.token = {id, summary.logprob(chosen)};
    if (request.slot != kNoSlot) sampling.last_sampled[request.slot] = id;
  }
  if (!sound || (request.top_logprobs == 0 && request.given == kNoToken)) return;

  int higher = 0;
  if (chosen < summary.highest) row.for_each([&](float logit, int /*id*/) { higher += logit > chosen ? 1 : 0; });
  higher = team_sum(higher);
  if (team_thread() == 0) out.rank = 1 + higher;
  list_top(row, summary, request.top_logprobs, out);
}

}  // namespace

void sample(const Device& device, Matrix logits, const Sampling& sampling) {
  static_assert(kMaxVocabulary <= kThreads * kThreads, "a draw searches two levels");
  const int team = device.hopper ? 8 : 1;
  launch(device, sample_rows, {.blocks = dim3(team, logits.rows), .threads = kThreads, .cluster_blocks = team}, logits,
         sampling);
}

}  // namespace isobit::gpu
