#include "backend/cpu/panels.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "backend/cpu/quantized_layouts.h"

namespace isobit::cpu {
namespace {

// Calls `visitor` with the panel's layout, or with its QuantizedLayout.
template <typename Visitor>
auto visit_layout(const PanelShape& shape, const Visitor& visitor) {
  return std::visit(
      [&]<typename Block>(const Block&) {
        if constexpr (Quantized<Block>) {
          return visitor(QuantizedLayout<Block>{});
        } else {
          return std::visit(visitor, shape.layout);
        }
      },
      shape.format);
}

// One column's share of a panel whose fields are arrays over the columns.
template <typename Byte>
struct Column {
  Byte* start;
  int index;
  int width;

  template <typename T>
  void put(int place, T value) const {
    std::memcpy(start + place * width + index * sizeof(T), &value, sizeof(T));
  }
  template <typename T>
  T get(int place) const {
    T value;
    std::memcpy(&value, start + place * width + index * sizeof(T), sizeof(T));
    return value;
  }
};

// Dense formats.

template <typename L>
size_t column_bytes(L /*layout*/, int inputs) {
  const size_t scales = kHasScales<L> ? sizeof(float) * ceil_div(inputs, kSegmentSteps) : 0;
  return sizeof(typename L::Block) * round_up(inputs, L::kStepInputs) + scales;
}

// Inlined into its task, the loop spills registers.
template <typename L>
[[gnu::noinline]] void pack(L /*layout*/, const StoredTensor& stored, int first_row, int columns, int width,
                            std::byte* panel) {
  using Block = L::Block;
  constexpr int kInputsInCache = 64;
  const auto inputs = static_cast<int>(stored.shape[1]);
  auto* values = reinterpret_cast<Block*>(panel);
  if (inputs % L::kStepInputs != 0) std::fill_n(values + (inputs - 1) * width, L::kStepInputs * width, Block{});
  for (int first = 0; first < inputs; first += kInputsInCache) {
    const int end = std::min(inputs, first + kInputsInCache);
    for (int column = 0; column < columns; ++column) {
      const std::byte* row = stored.bytes.data() + sizeof(Block) * (first_row + column) * inputs;
      for (int input = first; input < end; ++input) {
        std::memcpy(values + panel_index<L>(column, input, width), row + sizeof(Block) * input, sizeof(Block));
      }
    }
  }
  if constexpr (kHasScales<L>) {
    for (int column = 0; column < columns; ++column) {
      const Column<std::byte> scales{panel + inputs * width, column, width};
      for (int i = 0; i * kSegmentSteps < inputs; ++i) {
        scales.put(sizeof(float) * i, stored.scales.at(first_row + column, i * kSegmentSteps) * kFp8Shortfall);
      }
    }
  }
}

template <typename L>
void read(L /*layout*/, Column<const std::byte> column, int inputs, float* out) {
  const auto* values = reinterpret_cast<const L::Block*>(column.start);
  for (int input = 0; input < inputs; ++input) {
    out[input] = values[panel_index<L>(column.index, input, column.width)].decode();
    if constexpr (kHasScales<L>) {
      out[input] *= column.get<float>(inputs + sizeof(float) * (input / kSegmentSteps)) / kFp8Shortfall;
    }
  }
}

// Quantized formats.

template <typename Block>
size_t column_bytes(QuantizedLayout<Block> layout, int inputs) {
  return size_t{layout.kBytes} * (inputs / Block::kValues);
}

// `codes` has a byte for each input of a group.
template <int kBits, int kLowestBit>
void put_plane(const uint32_t* codes, Column<std::byte> column, int place) {
  constexpr uint32_t kMask = 0x01010101U * ((1 << kBits) - 1);
#pragma GCC unroll 8
  for (int word = 0; word < kBits; ++word) {
    uint32_t fields = 0;
#pragma GCC unroll 8
    for (int shift = 0; shift < 8; shift += kBits) fields |= (codes[shift + word] >> kLowestBit & kMask) << shift;
    column.put(place + sizeof(uint32_t) * word, fields);
  }
}

template <typename Block>
void put_block(const Block& block, Column<std::byte> column) {
  using L = QuantizedLayout<Block>;
  column.put(L::kScaleAt, block.scale);
  if constexpr (L::kCoding.has_offset) column.put(L::kOffsetAt, block.offset);
#pragma GCC unroll 16
  for (int i = 0; i < L::kFactors; ++i) {
    const int shared = L::kSharedFactorByte ? -block.offset_factor(i) << 4 : 0;
    column.put(L::kFactorsAt + i, static_cast<uint8_t>(block.factor(i) | shared));
    if constexpr (L::kCodesAt > L::kOffsetFactorsAt) {
      column.put(L::kOffsetFactorsAt + i, static_cast<uint8_t>(-block.offset_factor(i)));
    }
  }
  // Unrolled, every index is a constant, and the compiler vectorizes the format's own code(), if it sees one vector's
  // worth at a time.
  constexpr int kPiece = 16;
  uint8_t codes[Block::kValues];
#pragma GCC unroll 16
  for (int first = 0; first < Block::kValues; first += kPiece) {
    asm volatile("" : : "r"(&block), "r"(codes) : "memory");
#pragma GCC unroll 16
    for (int i = first; i < first + kPiece; ++i) codes[i] = block.code(i);
  }
  for (int group = 0; group < L::kGroups; ++group) {
    uint32_t words[kGroupInputs / sizeof(uint32_t)];
    std::memcpy(words, codes + group * kGroupInputs, sizeof(words));
    const int place = L::kCodesAt + group * L::kGroupBytes;
    put_plane<L::kLowBits, 0>(words, column, place);
    put_plane<L::kHighBits, L::kLowBits>(words, column, place + sizeof(uint32_t) * L::kLowBits);
  }
}

template <typename Block>
[[gnu::noinline, gnu::flatten]] void pack(QuantizedLayout<Block> layout, const StoredTensor& stored, int first_row,
                                          int columns, int width, std::byte* panel) {
  const int64_t blocks = stored.shape[1] / Block::kValues;
  const std::byte* rows = stored.bytes.data() + sizeof(Block) * first_row * blocks;
  for (int64_t i = 0; i < blocks; ++i) {
    for (int column = 0; column < columns; ++column) {
      const std::byte* from = rows + sizeof(Block) * (column * blocks + i);
      // The next panel's rows follow these.
      const std::byte* upcoming = rows + sizeof(Block) * ((blocks + i) * width + column);
      for (size_t line = 0; line < sizeof(Block); line += kLineBytes) __builtin_prefetch(upcoming + line, 0, 2);
      Block block;
      std::memcpy(&block, from, sizeof(Block));
      put_block(block, {panel + i * layout.kBytes * width, column, width});
    }
  }
}

// A packed block, seen through the parts that define its values.
template <typename Block>
struct PackedBlock : QuantizedBlock<PackedBlock<Block>> {
  using L = QuantizedLayout<Block>;
  static constexpr Coding kCoding = Block::kCoding;

  Column<const std::byte> column;
  F16 scale = column.get<F16>(L::kScaleAt);
  F16 offset = kCoding.has_offset ? column.get<F16>(L::kOffsetAt) : F16{};

  int factor(int i) const {
    if (L::kFactors == 0) return 1;
    return column.get<int8_t>(L::kFactorsAt + i) & (L::kSharedFactorByte ? 15 : -1);
  }
  int offset_factor(int i) const {
    if (L::kFactors == 0) return 1;
    return L::kSharedFactorByte ? -(column.get<uint8_t>(L::kFactorsAt + i) >> 4)
                                : -column.get<uint8_t>(L::kOffsetFactorsAt + i);
  }
  int code(int i) const {
    const int step = i % kGroupInputs / 4;
    const auto field = [&](int bits, int first_word) {
      const int place = L::kCodesAt + i / kGroupInputs * L::kGroupBytes + sizeof(uint32_t) * (first_word + step % bits);
      return column.get<uint32_t>(place) >> (i % 4 * 8 + step / bits * bits) & ((1 << bits) - 1);
    };
    return field(L::kLowBits, 0) | (L::kHighBits > 0 ? field(L::kHighBits, L::kLowBits) << L::kLowBits : 0);
  }
};

template <typename Block>
void read(QuantizedLayout<Block> layout, Column<const std::byte> column, int inputs, float* out) {
  for (int first = 0; first < inputs; first += Block::kValues, column.start += layout.kBytes * column.width) {
    const PackedBlock<Block> block{.column = column};
    for (int i = 0; i < Block::kValues; ++i) out[first + i] = block.decode(i);
  }
}

}  // namespace

size_t panel_bytes(const PanelShape& shape) {
  return shape.width * visit_layout(shape, [&](auto layout) { return column_bytes(layout, shape.inputs); });
}

void pack_panel(const PanelShape& shape, const StoredTensor& stored, int first_row, std::byte* panel) {
  const int columns = std::min(shape.width, static_cast<int>(stored.shape[0]) - first_row);
  if (columns < shape.width) std::memset(panel, 0, panel_bytes(shape));
  visit_layout(shape, [&](auto layout) { pack(layout, stored, first_row, columns, shape.width, panel); });
}

void read_column(const PanelShape& shape, const std::byte* panel, int column, float* out) {
  visit_layout(shape, [&](auto layout) { read(layout, {panel, column, shape.width}, shape.inputs, out); });
}

}  // namespace isobit::cpu
