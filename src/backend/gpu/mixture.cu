// A mixture of experts in five launches: route, copy each row to its experts, two matmuls, and add up the results.
//
// A pick is one of a row's experts. Each expert's picks are neighbouring rows of the matmuls' operands, in whichever
// order they arrive, since no result depends on its row.
#include <algorithm>

#include "backend/gpu/matmul/matmul.cuh"
#include "backend/gpu/norm.cuh"
#include "backend/gpu/ops.h"

namespace isobit::gpu {
namespace {

constexpr int kOwnExperts = kMaxExperts / kRowThreads;
static_assert(kMaxExperts < kCounters && kMaxChosenExperts <= kWarp);

struct Pick {
  int expert;
  int arrival;  // among its expert's picks
  float share;
};

// One matmul's list of tiles, and their size.
struct TileList {
  TokenTile* tiles;
  int tokens;
};

struct Workspace {
  int rows;  // of the operands: each expert's start at a whole octet
  Pick* picks;
  int* first_rows;  // of each expert
  TokenTile* tiles[2];
  std::byte* inputs;
  std::byte* inner;
  float* outputs;
  size_t bytes = 0;

  Workspace(const MixtureShape& shape, int tokens, std::byte* memory) {
    const int count = tokens * shape.top_k;
    rows = round_up(count + std::min(count, shape.experts) * (kOctet - 1), kOctet);
    const auto take = [&]<typename T>(T*& part, size_t items) {
      part = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(memory) + bytes);
      bytes += round_up(sizeof(T) * items, kAlignment);
    };
    take(picks, count);
    take(first_rows, shape.experts);
    for (TokenTile*& list : tiles) take(list, 1 + rows / kOctet);
    take(inputs, OperandLayout::max_bytes(rows, shape.hidden));
    take(inner, OperandLayout::max_bytes(rows, shape.width));
    take(outputs, size_t{1} * rows * shape.hidden);
  }

  // Past the L1 cache, which a kernel that has not yet waited cannot trust.
  __device__ const volatile Pick& pick(int index) const { return picks[index]; }
  __device__ int row_of(int index) const {
    return static_cast<const volatile int*>(first_rows)[pick(index).expert] + pick(index).arrival;
  }
};

// The sum over the threads before this one.
__device__ int64_t sum_before(int64_t own) {
  __shared__ int64_t of_warp[kRowThreads / kWarp];
  const int lane = threadIdx.x % kWarp;
  int64_t sum = own;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int64_t earlier = shuffle(sum, max(lane - distance, 0));
    if (lane >= distance) sum += earlier;
  }
  if (lane == kWarp - 1) of_warp[threadIdx.x / kWarp] = sum;
  __syncthreads();
  for (int warp = 0; warp < threadIdx.x / kWarp; ++warp) sum += of_warp[warp];
  return sum - own;
}

// Gives each expert its rows and its tiles, and leaves the counts at zero.
__device__ void lay_out_experts(int experts, int* counts, int* first_rows, const TileList (&lists)[2]) {
  // Three sums in one: octets, and the tiles of each list.
  constexpr int kFieldBits = 21;
  const auto field = [](int64_t sums, int index) {
    return static_cast<int>(sums >> index * kFieldBits) & ((1 << kFieldBits) - 1);
  };
  const auto needs = [&](int count) {
    return ceil_div(count, kOctet) + (int64_t{ceil_div(count, lists[0].tokens)} << kFieldBits) +
           (int64_t{ceil_div(count, lists[1].tokens)} << 2 * kFieldBits);
  };
  const int share = ceil_div(experts, kRowThreads);
  const int first = threadIdx.x * share;
  const int owned = min(share, experts - first);
  int own_counts[kOwnExperts];
  int64_t own = 0;
#pragma unroll
  for (int i = 0; i < kOwnExperts && i < owned; ++i) {
    own_counts[i] = atomicExch(counts + first + i, 0);
    own += needs(own_counts[i]);
  }
  int64_t before = sum_before(own);
#pragma unroll
  for (int i = 0; i < kOwnExperts && i < owned; ++i) {
    const int first_row = first_rows[first + i] = field(before, 0) * kOctet;
    const int end = first_row + own_counts[i];
#pragma unroll
    for (int list = 0; list < 2; ++list) {
      TokenTile* next = lists[list].tiles + 1 + field(before, 1 + list);
      for (int row = first_row; row < end; row += lists[list].tokens) *next++ = {first + i, row, end};
    }
    before += needs(own_counts[i]);
  }
  if (threadIdx.x == kRowThreads - 1) {
#pragma unroll
    for (int list = 0; list < 2; ++list) lists[list].tiles[0].end = field(before, 1 + list);
  }
}

// One block per row. An expert's rank is the number that beat it, which needs no rounds of reduction.
__global__ void __launch_bounds__(kRowThreads) route(Mixture layer, Matrix router_logits, Workspace space,
                                                     TileList first_list, TileList second_list, int* counters) {
  __shared__ float logits[kMaxExperts];
  __shared__ int ranked[kMaxChosenExperts];
  __shared__ bool is_last;
  const auto [hidden, width, experts, top_k] = layer.shape;
  allow_next_kernel();
  await_previous_kernel();
  for (int expert = threadIdx.x; expert < experts; expert += kRowThreads) {
    logits[expert] = fmaxf(router_logits.row(blockIdx.x)[expert], -INFINITY);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < experts; expert += kRowThreads) {
    const float own = logits[expert];
    int rank = 0;
#pragma unroll 16
    for (int other = 0; other < experts; ++other) rank += other < expert ? logits[other] >= own : logits[other] > own;
    if (rank < top_k) ranked[rank] = expert;
  }
  __syncthreads();

  int* counts = counters + 1;
  if (threadIdx.x < kWarp) {
    const bool is_pick = threadIdx.x < top_k;
    const int expert = ranked[is_pick ? threadIdx.x : 0];
    const int arrival = is_pick ? atomicAdd(counts + expert, 1) : 0;
    const auto weight = [&](int of) { return expf(logits[of] - logits[ranked[0]]); };
    float total = is_pick && layer.renormalize ? weight(expert) : 0;
    for (int other = threadIdx.x; !layer.renormalize && other < experts; other += kWarp) total += weight(other);
    total = lane_sum(total);
    if (is_pick) {
      layer.chosen[blockIdx.x * top_k + threadIdx.x] = expert;
      space.picks[blockIdx.x * top_k + threadIdx.x] = {expert, arrival, weight(expert) / total};
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) is_last = gridDim.x == 1 || arrives_last(counters, gridDim.x);
  __syncthreads();
  if (is_last) lay_out_experts(experts, counts, space.first_rows, {first_list, second_list});
}

__global__ void __launch_bounds__(kRowThreads)
    deal_out(Mixture layer, Matrix residual, Workspace space, OperandLayout out) {
  RowNorm<3> row_norm(layer.norm, residual.columns);
  await_previous_kernel();
  // Only now, so that the kernels after this one may read the routing before they wait.
  allow_next_kernel();
  const int top_k = layer.shape.top_k;
  const int lane_row = space.row_of(blockIdx.x * top_k + min(static_cast<int>(threadIdx.x % kWarp), top_k - 1));
  row_norm.apply(residual.row(blockIdx.x), [&](int column, const Run& run) {
    for (int pick = 0; pick < top_k; ++pick) {
      Run copy = {run[0], run[1], run[2], run[3]};
      out.store(shuffle(lane_row, pick), column, copy, column < out.groups * kGroup);
    }
  });
}

__global__ void __launch_bounds__(kRowThreads)
    add_up(Mixture layer, Matrix router_logits, Workspace space, Matrix residual) {
  allow_next_kernel();
  const auto [hidden, width, experts, top_k] = layer.shape;
  const int lane_pick = blockIdx.x * top_k + min(static_cast<int>(threadIdx.x % kWarp), top_k - 1);
  const int lane_row = space.row_of(lane_pick);
  const float lane_share = space.pick(lane_pick).share;
  await_previous_kernel();
  const int column = blockIdx.y * kSweep + threadIdx.x * kRun;
  Run sums = {};
  const auto add = [&](float share, const Run& run) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] = fmaf(share, run[i], sums[i]);
  };
  constexpr int kInFlight = 8;
  Run runs[kInFlight];
  for (int first = 0; first < top_k; first += kInFlight) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      load_run(space.outputs + int64_t{shuffle(lane_row, first + i)} * hidden, first + i < top_k ? column : hidden,
               hidden, runs[i]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) add(shuffle(lane_share, first + i), runs[i]);
  }
  if (layer.shared != nullptr) {
    load_run(layer.shared + int64_t{blockIdx.x} * hidden, column, hidden, runs[0]);
    add(sigmoid(router_logits.row(blockIdx.x)[experts]), runs[0]);
  }
  add_run(residual.row(blockIdx.x), column, hidden, sums);
}

}  // namespace

size_t workspace_bytes(const MixtureShape& shape, const StepLimits& limits) {
  return Workspace(shape, limits.rows, nullptr).bytes;
}

void mix_experts(const Device& device, const Mixture& layer, Matrix router_logits, Matrix residual) {
  const MixtureShape& shape = layer.shape;
  const Workspace space(shape, residual.rows, layer.workspace);
  const Operand inputs{space.inputs, space.rows, shape.hidden, layer.gate_up->input_encoding};
  const Operand inner{space.inner, space.rows, shape.width, layer.down->input_encoding};
  Matmul up = gated_job(inputs, *layer.gate_up, inner);
  Matmul down = linear_job(inner, packed(*layer.down).segments.front(), Ending::kStore, nullptr,
                           {space.outputs, space.rows, shape.hidden});
  up.routing = {space.tiles[0], shape.experts, residual.rows * shape.top_k};
  down.routing = {space.tiles[1], shape.experts, residual.rows * shape.top_k};
  const MatmulKernel& up_kernel = choose_kernel(device, up);
  const MatmulKernel& down_kernel = choose_kernel(device, down);

  const Grid by_row{dim3(residual.rows), kRowThreads};
  launch(device, route, by_row, layer, router_logits, space, {space.tiles[0], up_kernel.tokens},
         {space.tiles[1], down_kernel.tokens}, device.counters);
  launch(device, deal_out, by_row, layer, residual, space, up.x);
  up_kernel.launch(device, up);
  down_kernel.launch(device, down);
  launch(device, add_up, {dim3(residual.rows, ceil_div(shape.hidden, kSweep)), kRowThreads}, layer, router_logits,
         space, residual);
}

}  // namespace isobit::gpu
