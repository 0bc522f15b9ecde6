// The matrix products: one in floats, behind dense layers and both halves of attention, and one in integers.
#if defined(ISOBIT_CPU_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ISOBIT_CPU_MULTIPLY_INL_H
#undef ISOBIT_CPU_MULTIPLY_INL_H
#else
#define ISOBIT_CPU_MULTIPLY_INL_H
#endif

#include "backend/cpu/quantized_layouts.h"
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

// Strips are wide when rows are few. Memory is then the limit, and is fastest when read just this far ahead.
constexpr int kStreamAheadBytes = 512;

// A task multiplies a block of rows by a strip of panels. The rows stay in cache from one strip to the next.
constexpr int kBlockRows = 16 * kTileRows;

// Cuts rows into blocks of nearly equal height.
constexpr int block_rows(int rows) {
  return std::min(rows, round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), 2 * kTileRows));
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
  const std::byte* scales = nullptr;  // the first panel's, if a weight's panels have them
};

// An output's bits depend on its row of x and its column of the panel, and on nothing else in `product`.
void multiply(Layout layout, const Product& product);

constexpr ByteProducts kByteProducts = HWY_TARGET == HWY_AVX3_ZEN4  ? ByteProducts::kQuadsTo32Bits
                                       : HWY_ARCH_X86 && kLanes > 4 ? ByteProducts::kPairsTo16Bits
                                                                    : ByteProducts::kNone;

struct QuantizedProduct {
  RoundedRows x;
  int rows;  // at most kBlockRows
  int inputs;
  const std::byte* panels;
  size_t panel_bytes;
  int panel_count;  // at most kMaxTilePanels
  float* out;       // receives whole panels
  int out_stride;
};

// Fills in one row of RoundedRows(x, inputs).
void round_row(Operand x, int row, Inputs inputs);
void multiply(const Format& format, Inputs inputs, const QuantizedProduct& product);

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
