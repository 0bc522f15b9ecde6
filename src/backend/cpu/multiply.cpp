#include <hwy/cache_control.h>

#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/multiply.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/multiply-inl.h"
#include "backend/cpu/unpack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isobit::cpu::HWY_NAMESPACE {
namespace {

template <typename L>
constexpr int kStepBytes = sizeof(typename L::Block) * kPanelWidth * L::kStepInputs;

constexpr int kScaleBytes = sizeof(float) * kPanelWidth;  // of one segment

// The part of a product whose sums are in registers together.
struct Tile {
  const std::byte* x;
  const std::byte* panels;
  const std::byte* scales;
  float* out;
  const std::byte* prefetch;
  size_t prefetch_stride;  // per step
};

template <typename L, int kRows, int kPanels>
void multiply_tile(const Product& product, const Tile& tile) {
  const size_t x_row_bytes = product.x_row_bytes;
  const size_t panel_bytes = product.panel_bytes;
  const size_t prefetch_stride = tile.prefetch_stride;
  const std::byte* x = tile.x;
  const std::byte* step = tile.panels;
  const std::byte* prefetch = tile.prefetch;
  const int steps = ceil_div(product.inputs, L::kStepInputs);

  for (int first = 0; first < steps; first += kSegmentSteps) {
    Floats sums[kRows][2 * kPanels];
#pragma GCC unroll 32
    for (int i = 0; i < kRows * 2 * kPanels; ++i) sums[i % kRows][i / kRows] = splat(0);

    const std::byte* end = x + std::min(kSegmentSteps, steps - first) * kStepXBytes;
    do {
#pragma GCC unroll 32
      for (int panel = 0; panel < kPanels; ++panel) {
#pragma GCC unroll 32
        for (int line = 0; line < kStepBytes<L>; line += kLineBytes)
          hwy::Prefetch(prefetch + panel * panel_bytes + line);
        const auto unpacked = unpack(L{}, step + panel * panel_bytes);
#pragma GCC unroll 32
        for (int row = 0; row < kRows; ++row) {
          unpacked.add_products(x + row * x_row_bytes, sums[row][2 * panel], sums[row][2 * panel + 1]);
        }
      }
      x += kStepXBytes;
      step += kStepBytes<L>;
      prefetch += prefetch_stride;
    } while (x != end);

    if (tile.scales != nullptr) {
      const std::byte* scales = tile.scales + kScaleBytes * (first / kSegmentSteps);
#pragma GCC unroll 32
      for (int i = 0; i < 2 * kPanels; ++i) {
        const Floats scale = load(reinterpret_cast<const float*>(scales + i / 2 * panel_bytes) + i % 2 * kLanes);
#pragma GCC unroll 32
        for (int row = 0; row < kRows; ++row) sums[row][i] = hn::Mul(sums[row][i], scale);
      }
    }

    const bool accumulate = product.accumulate || first > 0;
    const size_t out_stride = product.out_stride;
    float* out = tile.out;
#pragma GCC unroll 32
    for (int row = 0; row < kRows; ++row, out += out_stride) {
#pragma GCC unroll 32
      for (int i = 0; i < 2 * kPanels; ++i) {
        store(accumulate ? hn::Add(load(out + i * kLanes), sums[row][i]) : sums[row][i], out + i * kLanes);
      }
    }
  }
}

using TileKernel = void(const Product&, const Tile&);

// Indexed by rows - 1, then by whether the tile has tile_panels(rows) panels, and not one.
template <typename L>
constexpr auto kTileKernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return std::array<std::array<TileKernel*, 2>, kTileRows>{
      {{multiply_tile<L, kIndex + 1, 1>, multiply_tile<L, kIndex + 1, tile_panels(kIndex + 1)>}...}};
}(std::make_integer_sequence<int, kTileRows>());

template <typename L>
void multiply_panels(const Product& product) {
  // Tiles of equal height: a last one of a row or two would wait on the latency of its sums.
  const int tiles = ceil_div(product.rows, kTileRows);
  const int short_rows = product.rows / tiles;
  const int tall_tiles = product.rows % tiles;
  const int widest = tile_panels(product.rows);
  // While the tiles work on some panels, each fetches its share of the next ones.
  const size_t prefetch_stride = ceil_div(kStepBytes<L>, tiles);
  const size_t prefetch_share = prefetch_stride * ceil_div(product.inputs, L::kStepInputs);

  for (int panel = 0; panel < product.panel_count;) {
    const int panels = product.panel_count - panel >= widest ? widest : 1;
    Tile tile{.x = product.x,
              .panels = product.panels + panel * product.panel_bytes,
              .scales = product.scales != nullptr ? product.scales + panel * product.panel_bytes : nullptr,
              .out = product.out + panel * kPanelWidth,
              .prefetch_stride = prefetch_stride};
    panel += panels;
    tile.prefetch = panel < product.panel_count ? product.panels + panel * product.panel_bytes : product.upcoming;
    for (int i = 0; i < tiles; ++i) {
      const int rows = short_rows + (i < tall_tiles ? 1 : 0);
      kTileKernels<L>[rows - 1][panels > 1](product, tile);
      tile.x += rows * product.x_row_bytes;
      tile.out += rows * product.out_stride;
      tile.prefetch += prefetch_share;
    }
  }
}

// Widening FP8 takes half as long as a tile's multiply-adds, so many rows share one widened segment at a time.
void multiply_widened(const Product& product) {
  using L = Plain<Fp8>;
  for (int panel = 0; panel < product.panel_count; ++panel) {
    const size_t offset = panel * product.panel_bytes;
    for (int first = 0; first < product.inputs; first += kSegmentSteps) {
      HWY_ALIGN float widened[kSegmentSteps][kPanelWidth];
      Product segment = product;
      segment.x += first * kStepXBytes;
      segment.inputs = std::min(kSegmentSteps, product.inputs - first);
      segment.panels = segment.upcoming = reinterpret_cast<const std::byte*>(widened);
      segment.panel_count = 1;
      segment.out += panel * kPanelWidth;
      segment.accumulate = product.accumulate || first > 0;
      if (product.scales != nullptr) segment.scales += offset + kScaleBytes * (first / kSegmentSteps);
      for (int i = 0; i < segment.inputs; ++i) {
        const std::byte* step = product.panels + offset + (first + i) * kStepBytes<L>;
        hwy::Prefetch(step + kSegmentSteps * kStepBytes<L>);
        const auto [left, right] = unpack(L{}, step);
        store(left, widened[i]);
        store(right, widened[i] + kLanes);
      }
      multiply_panels<Plain<F32>>(segment);
    }
  }
}

}  // namespace

int panel_width() { return kPanelWidth; }
bool has_bf16_dot() { return HWY_NATIVE_DOT_BF16; }

void multiply(Layout layout, const Product& product) {
  if (std::holds_alternative<Plain<Fp8>>(layout) && product.rows > kTileRows) return multiply_widened(product);
  std::visit(
      [&]<typename L>(L) {
        if constexpr (HWY_NATIVE_DOT_BF16 || !std::is_same_v<L, Bf16Pairs>) multiply_panels<L>(product);
      },
      layout);
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
