// A mixture of experts: rows are grouped by expert, so that each expert's weights are read once.
#include <array>
#include <numeric>

#include "backend/cpu/mixture_memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/mixture.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isobit::cpu::HWY_NAMESPACE {

RmsNormKernel rms_norm;
LinearKernel linear;

namespace {

void route(const Mixture& layer, const float* router_logits, int32_t* chosen, float* shares) {
  const MixtureShape& shape = layer.shape;
  float logits[kMaxExperts];
  int32_t order[kMaxExperts];
  for (int i = 0; i < shape.experts; ++i) logits[i] = std::isnan(router_logits[i]) ? -kInfinity : router_logits[i];
  std::iota(order, order + shape.experts, 0);
  std::partial_sort(order, order + shape.top_k, order + shape.experts,
                    [&](int a, int b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); });
  const auto weight = [&](int rank) { return std::exp(double{logits[order[rank]]} - logits[order[0]]); };
  double total = 0;
  for (int rank = 0; rank < (layer.renormalize ? shape.top_k : shape.experts); ++rank) total += weight(rank);
  for (int rank = 0; rank < shape.top_k; ++rank) {
    chosen[rank] = order[rank];
    shares[rank] = static_cast<float>(weight(rank) / total);
  }
}

std::span<const RowBlock> group_by_expert(const Mixture& layer, int pairs, const MixtureMemory& memory) {
  std::array<int, kMaxExperts> next{};
  for (int i = 0; i < pairs; ++i) ++next[layer.chosen[i]];
  RowBlock* block = memory.blocks;
  for (int expert = 0, first = 0; expert < layer.shape.experts; ++expert) {
    const int rows = std::exchange(next[expert], first);
    for (int done = 0; done < rows; done += block++->rows) {
      *block = {first + done, std::min(block_rows(rows), rows - done), expert};
    }
    first += rows;
  }
  for (int i = 0; i < pairs; ++i) {
    memory.pair_of[i] = next[layer.chosen[i]]++;
    memory.row_of[memory.pair_of[i]] = i / layer.shape.top_k;
  }
  return {memory.blocks, block};
}

void add_scaled(float share, const float* values, int count, float* sums) {
  for (int i = 0; i < count; i += kLanes) {
    store(hn::MulAdd(splat(share), load(values + i, count - i), load(sums + i, count - i)), sums + i, count - i);
  }
}

}  // namespace

void mix_experts(ThreadPool& pool, const Mixture& layer, Matrix router_logits, Matrix residual) {
  const MixtureShape& shape = layer.shape;
  const int pairs = residual.rows * shape.top_k;
  const MixtureMemory memory(shape, residual.rows, layer.workspace);
  pool.run(residual.rows, [&](int row, int /*thread*/) {
    route(layer, router_logits.row(row), layer.chosen + row * shape.top_k, memory.shares + row * shape.top_k);
  });
  const std::span blocks = group_by_expert(layer, pairs, memory);

  const Operand x{memory.wide, pairs, shape.hidden, layer.gate_up->input_encoding};
  const Operand hidden{memory.hidden, pairs, shape.width, layer.down->input_encoding};
  const Matrix outputs{reinterpret_cast<float*>(memory.wide), pairs, shape.hidden};
  rms_norm(pool, residual, memory.row_of, layer.norm, x);
  linear(pool, {x, packed(*layer.gate_up), Linear::Ending::kGate, nullptr, {}, hidden, blocks});
  linear(pool, {hidden, packed(*layer.down), Linear::Ending::kStore, nullptr, outputs, {}, blocks});

  pool.run(residual.rows, [&](int row, int /*thread*/) {
    for (int i = row * shape.top_k; i < (row + 1) * shape.top_k; ++i) {
      add_scaled(memory.shares[i], outputs.row(memory.pair_of[i]), shape.hidden, residual.row(row));
    }
    if (layer.shared == nullptr) return;
    const auto share = static_cast<float>(1 / (1 + std::exp(-double{router_logits.row(row)[shape.experts]})));
    add_scaled(share, layer.shared + int64_t{row} * shape.hidden, shape.hidden, residual.row(row));
  });
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
