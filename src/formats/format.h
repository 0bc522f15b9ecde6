// The list of weight formats. A format is the struct of one stored block: its name, how many values it holds, and
// decode(index), which runs on the host and on a GPU alike.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "formats/bf16.h"
#include "formats/f16.h"
#include "formats/f32.h"
#include "formats/fp8.h"
#include "formats/iq4_nl.h"
#include "formats/iq4_xs.h"
#include "formats/q2_k.h"
#include "formats/q3_k.h"
#include "formats/q4_0.h"
#include "formats/q4_1.h"
#include "formats/q4_k.h"
#include "formats/q5_0.h"
#include "formats/q5_1.h"
#include "formats/q5_k.h"
#include "formats/q6_k.h"
#include "formats/q8_0.h"

namespace isobit {

// Only the alternative matters, not its value: std::visit turns a format into its block type.
using Format = std::variant<F32, F16, Bf16, Fp8, Q80, Q6K, Q5K, Q51, Q50, Q4K, Q41, Q40, Iq4Nl, Iq4Xs, Q3K, Q2K>;

inline constexpr auto kFormats = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{Format(std::in_place_index<kIndex>)...};
}(std::make_index_sequence<std::variant_size_v<Format>>());

std::string_view format_name(const Format& format);
std::optional<Format> find_format(std::string_view name);
// A row holds whole blocks.
int block_values(const Format& format);
size_t stored_bytes(const Format& format, int64_t values);

// Multipliers for the tiles of an FP8 matrix. The last tiles may be cut short.
struct ScaleGrid {
  static constexpr int kColumnStep = 128;

  int tile_rows = 0;
  int tile_columns = 0;       // a multiple of kColumnStep, or the whole row
  int columns = 0;            // of tiles
  std::vector<float> values;  // row-major; empty stands for 1

  float at(int64_t row, int64_t column) const {
    return values.empty() ? 1 : values[row / tile_rows * columns + column / tile_columns];
  }
};

// A tensor as a checkpoint holds it, row-major. `bytes` belongs to the checkpoint and may be unaligned.
struct StoredTensor {
  std::string name;
  Format format;
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;
  ScaleGrid scales;

  // Decodes out.size() values, from the flat index `first`, which starts a block.
  void decode(int64_t first, std::span<float> out) const;
  std::vector<float> decode() const;
};

}  // namespace isobit
