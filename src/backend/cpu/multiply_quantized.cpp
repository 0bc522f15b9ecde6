// Unpacks quantized panels and walks over their groups.
#include <hwy/cache_control.h>

#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/multiply_quantized.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/integer_dots-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isobit::cpu::HWY_NAMESPACE {
namespace {

// A group as it is stored, which is unpacked in registers.
template <typename Block, typename Dot>
class PackedGroup {
 public:
  HWY_INLINE PackedGroup(const std::byte* block, int group)
      : block_(block), codes_(block + (L::kCodesAt + group * L::kGroupBytes) * kPanelWidth), group_(group) {}

  HWY_INLINE void prefetch() const {
    constexpr int kShare = ceil_div(L::kBytes * kPanelWidth, L::kGroups);
#pragma GCC unroll 32
    for (int line = 0; line < kShare; line += kLineBytes)
      hwy::Prefetch(block_ + group_ * kShare + kStreamAheadBytes + line);
  }

  HWY_INLINE Ints weights(int step, int half) const {
    if constexpr (!kAsWords) return hn::BitCast(kInts, codes(step, half));
    const hn::ScalableTag<uint16_t> words;
    const auto pairs = hn::BitCast(words, codes(step / 2, half));
    const auto one = step % 2 == 0 ? hn::And(pairs, hn::Set(words, 0xFF)) : hn::ShiftRight<8>(pairs);
    return hn::BitCast(kInts, hn::Sub(one, hn::Set(words, kZero)));
  }

  HWY_INLINE Floats scale(int stretch, int half) const {
    if constexpr (L::kFactors == 0) return halves(L::kScaleAt, half);
    Ints factor = factors(L::kFactorsAt, stretch, half);
    if constexpr (L::kSharedFactorByte) factor = hn::And(factor, hn::Set(kInts, 15));
    return hn::Mul(halves(L::kScaleAt, half), hn::ConvertTo(kFloats, factor));
  }

  HWY_INLINE Floats offset(int stretch, int half) const {
    static_assert(!kCoding.has_offset || kZero == 0);
    if constexpr (!kCoding.has_offset) return kAsWords ? splat(0) : hn::Mul(scale(stretch, half), splat(-kZero));
    if constexpr (L::kFactors == 0) return halves(L::kOffsetAt, half);
    const Ints factor = L::kSharedFactorByte
                            ? hn::And(hn::ShiftRight<4>(factors(L::kFactorsAt, stretch, half)), hn::Set(kInts, 15))
                            : factors(L::kOffsetFactorsAt, stretch, half);
    return hn::Mul(hn::Neg(halves(L::kOffsetAt, half)), hn::ConvertTo(kFloats, factor));
  }

 private:
  using L = QuantizedLayout<Block>;
  using Codes = hn::Vec<decltype(kCodes)>;
  static constexpr Coding kCoding = Block::kCoding;
  static constexpr bool kAsWords = sizeof(typename Dot::Level) == 2;
  static constexpr int kZero = kCoding.nonlinear ? 128 : kCoding.zero;

  // The field of a plane that holds inputs 4 * quad and on, moved to bit kTo of its byte.
  template <int kBits, int kTo>
  HWY_INLINE Codes field(int quad, int half) const {
    const auto* word = reinterpret_cast<const int32_t*>(codes_) + (kTo + quad % kBits) * kPanelWidth + half * kLanes;
    const Ints fields = hn::LoadU(kInts, word);
    const int from = quad / kBits * kBits;
    const Ints moved = from >= kTo ? hn::ShiftRightSame(fields, from - kTo) : hn::ShiftLeftSame(fields, kTo - from);
    return hn::And(hn::BitCast(kCodes, moved), hn::Set(kCodes, ((1 << kBits) - 1) << kTo));
  }

  // Levels plus kZero.
  HWY_INLINE Codes codes(int quad, int half) const {
    Codes codes = field<L::kLowBits, 0>(quad, half);
    if constexpr (L::kHighBits > 0) codes = hn::Or(codes, field<L::kHighBits, L::kLowBits>(quad, half));
    if constexpr (kCoding.nonlinear) {
      alignas(16) static constexpr auto kTable = [] {
        std::array<uint8_t, 16> table{};
        for (int code = 0; code < 16; ++code) table[code] = kCoding.level(code) + kZero;
        return table;
      }();
      codes = hn::TableLookupBytes(hn::LoadDup128(kCodes, kTable.data()), codes);
    }
    return codes;
  }

  HWY_INLINE Floats halves(int place, int half) const {
    const hn::Rebind<hwy::float16_t, decltype(kFloats)> narrow;
    const auto* values = reinterpret_cast<const hwy::float16_t*>(block_ + place * kPanelWidth);
    return hn::PromoteTo(kFloats, hn::LoadU(narrow, values + half * kLanes));
  }

  HWY_INLINE Ints factors(int place, int stretch, int half) const {
    const hn::Rebind<int8_t, decltype(kInts)> narrow;
    const int index = place + group_ * (kGroupInputs / kCoding.group) + stretch;
    const auto* values = reinterpret_cast<const int8_t*>(block_) + index * kPanelWidth;
    return hn::PromoteTo(kInts, hn::LoadU(narrow, values + half * kLanes));
  }

  const std::byte* block_;
  const std::byte* codes_;
  int group_;
};

// Adds to sums[panel][row]. With kRows of 0, there may be any number. The panels advance together, since memory is
// fastest when it is read in a few streams at once.
template <typename Block, typename Dot, int kRows>
HWY_NOINLINE void multiply_panels(const QuantizedProduct& product, int rows, float* HWY_RESTRICT sums) {
  using L = QuantizedLayout<Block>;
  const std::byte* x = product.x.groups;
  const size_t x_stride = product.x.stride;
  const size_t panel_bytes = product.panel_bytes;
  const int panels = product.panel_count;
  const std::byte* end = product.panels + size_t{L::kBytes} * kPanelWidth * (product.inputs / Block::kValues);
  for (const std::byte* block = product.panels; block != end; block += L::kBytes * kPanelWidth) {
#pragma GCC unroll 1
    for (int i = 0; i < L::kGroups; ++i, x += x_stride) {
#pragma GCC unroll 1
      for (int panel = 0; panel < panels; ++panel) {
        const PackedGroup<Block, Dot> group(block + panel * panel_bytes, i);
        const auto* inputs = reinterpret_cast<const Dot::Input*>(x);
        group.prefetch();
        if constexpr (kRows > 0) {
          add_products<Dot, kRows>(group, inputs, sums + panel * kRows * kPanelWidth);
        } else {
          add_products(UnpackedGroup<Dot>(group), inputs, rows, sums + panel * rows * kPanelWidth);
        }
      }
    }
  }
}

template <typename Block, typename Dot>
void multiply_rows(const QuantizedProduct& product, int rows, float* sums) {
  // The fallback instruction set is not worth more code.
  if constexpr (HWY_TARGET != HWY_SSE2) {
    if (rows == 1) return multiply_panels<Block, Dot, 1>(product, rows, sums);
    if (rows == 2) return multiply_panels<Block, Dot, 2>(product, rows, sums);
  }
  multiply_panels<Block, Dot, 0>(product, rows, sums);
}

// Bytes meet unsigned codes, whose zero goes into the offset.
template <typename Block>
void multiply_format(Inputs inputs, const QuantizedProduct& product, int rows, float* sums) {
  constexpr Coding kCoding = Block::kCoding;
  constexpr Inputs kFastest = fastest_inputs(kCoding, kByteProducts);
  if constexpr (kFastest != Inputs::kWords) {
    using Dot = std::conditional_t<kFastest == Inputs::kBytes, ScaledDot<int8_t, kCoding.group, true>,
                                   RunDot<kFastest == Inputs::kLongRuns ? 1 : 4, kCoding.group>>;
    if (inputs == kFastest) return multiply_rows<Block, Dot>(product, rows, sums);
  }
  multiply_rows<Block, ScaledDot<int16_t, kCoding.group, kCoding.has_offset>>(product, rows, sums);
}

}  // namespace

ByteProducts byte_products() { return kByteProducts; }

void multiply(const Format& format, Inputs inputs, const QuantizedProduct& product) {
  const int terms = terms_of(inputs);
  const int rows = product.rows * terms;
  HWY_ALIGN float sums[2 * kBlockRows * kMaxTilePanels * kPanelWidth];
  std::fill_n(sums, product.panel_count * rows * kPanelWidth, 0.0F);
  std::visit(
      [&]<typename Block>(const Block&) {
        if constexpr (Quantized<Block>) multiply_format<Block>(inputs, product, rows, sums);
      },
      format);
  const float* next = sums;
  for (int panel = 0; panel < product.panel_count; ++panel) {
    for (int row = 0; row < product.rows; ++row, next += terms * kPanelWidth) {
      for (int i = 0; i < kPanelWidth; i += kLanes) {
        const Floats sum = terms == 1 ? load(next + i) : hn::Add(load(next + i), load(next + kPanelWidth + i));
        store(hn::Mul(sum, splat(product.x.scales[row])),
              product.out + row * product.out_stride + panel * kPanelWidth + i);
      }
    }
  }
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
