#include "backend/cpu/packed_weight.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace isobit::cpu {
namespace {

Layout choose_layout(Format format, Encoding encoding) {
  if (encoding == kBf16Rows) return Bf16Pairs{};
  return std::visit(
      []<typename Block>(Block) -> Layout {
        if constexpr (std::is_same_v<Block, F32> || std::is_same_v<Block, F16>) return Plain<Block>{};
        return Bf16Halves{};  // UNFINISHED
      },
      format);
}

// Inlined into its task, the loop spills registers.
template <typename L>
[[gnu::noinline]] void pack_panel(const std::byte* rows, int columns, int inputs, int width, typename L::Block* panel) {
  using Block = L::Block;
  constexpr int kInputsInCache = 64;
  if (columns < width || inputs % L::kStepInputs != 0) {
    std::fill_n(panel, width * round_up(inputs, L::kStepInputs), Block{});
  }
  for (int first = 0; first < inputs; first += kInputsInCache) {
    const int end = std::min(inputs, first + kInputsInCache);
    for (int column = 0; column < columns; ++column) {
      const std::byte* row = rows + sizeof(Block) * column * inputs;
      for (int input = first; input < end; ++input) {
        std::memcpy(panel + panel_index<L>(column, input, width), row + sizeof(Block) * input, sizeof(Block));
      }
    }
  }
}

}  // namespace

PackedWeight::PackedWeight(const WeightSource& source, int width, bool bf16_dot, Backend& memory, ThreadPool& pool)
    : panel_width(width) {
  const auto is_bf16 = [](const StoredTensor& part) { return std::holds_alternative<Bf16>(part.format); };
  const Encoding encoding = bf16_dot && std::ranges::all_of(source.parts, is_bf16) ? kBf16Rows : kFloatRows;
  inputs = source.inputs();
  outputs = source.outputs();
  input_encoding = encoding;

  int first_column = 0;
  for (const StoredTensor& stored : source.parts) {
    const auto columns = static_cast<int>(stored.shape[0]);
    Part part{.layout = choose_layout(stored.format, encoding),
              .first_column = first_column,
              .columns = columns,
              .panels = ceil_div(columns, width)};
    std::visit(
        [&]<typename L>(L) {
          using Block = L::Block;
          part.panel_bytes = sizeof(Block) * width * round_up(inputs, L::kStepInputs);
          part.data = memory.allocate(part.panels * part.panel_bytes);
          pool.run(part.panels, [&](int panel, int /*thread*/) {
            pack_panel<L>(stored.bytes.data() + sizeof(Block) * inputs * width * panel,
                          std::min(width, columns - panel * width), inputs, width,
                          reinterpret_cast<Block*>(part.panel(panel)));
          });
        },
        part.layout);
    parts.push_back(std::move(part));
    first_column += columns;
  }
}

void PackedWeight::decode_column(int column, float* out) const {
  const Part* part = parts.data();
  for (; column >= part->columns; ++part) column -= part->columns;
  std::visit(
      [&]<typename L>(L) {
        const auto* panel = reinterpret_cast<const L::Block*>(part->panel(column / panel_width));
        for (int input = 0; input < inputs; ++input) {
          out[input] = panel[panel_index<L>(column % panel_width, input, panel_width)].decode();
        }
      },
      part->layout);
}

}  // namespace isobit::cpu
