// The one matrix product, behind linear layers and both halves of attention.
#if defined(ISOBIT_CPU_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ISOBIT_CPU_MULTIPLY_INL_H
#undef ISOBIT_CPU_MULTIPLY_INL_H
#else
#define ISOBIT_CPU_MULTIPLY_INL_H
#endif

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isobit::cpu::HWY_NAMESPACE {

// The rows whose sums for one panel fit in the registers. With 32 of those, x86 runs out of pointers first.
constexpr int kTileRows = HWY_ARCH_X86 && kLanes < 16 ? 6 : 10;
constexpr int kMaxTilePanels = 4;

// Few rows take several panels at once, to have enough sums in flight.
constexpr int tile_panels(int rows) {
  if (rows == 1) return kMaxTilePanels;
  return 2 * rows <= kTileRows ? 2 : 1;
}

struct Product {
  const std::byte* x;  // rows in the encoding that the layout takes
  size_t x_row_bytes;
  int rows;
  int inputs;
  const std::byte* panels;
  size_t panel_bytes;
  int panel_count;
  const std::byte* upcoming;  // the panels of this thread's likely next product, to be prefetched
  float* out;                 // receives whole panels
  int out_stride;
  bool accumulate = false;
};

// An output's bits depend on its row of x and its column of the panel, and on nothing else in `product`.
void multiply(Layout layout, const Product& product);

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
