// The list of weight formats. A format is the struct of one stored block: its name, how many values it holds, and
// decode(index), which runs on the host and on a GPU alike.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "formats/bf16.h"
#include "formats/f16.h"
#include "formats/f32.h"

namespace isobit {

// Only the alternative matters, not its value: std::visit turns a format into its block type.
using Format = std::variant<F32, F16, Bf16>;

std::string_view format_name(Format format);
std::optional<Format> find_format(std::string_view name);
size_t stored_bytes(Format format, int64_t values);

// A tensor as a checkpoint holds it, row-major. `bytes` belongs to the checkpoint and may be unaligned.
struct StoredTensor {
  std::string name;
  Format format;
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;

  // Decodes out.size() values, from the flat index `first`, which starts a block.
  void decode(int64_t first, std::span<float> out) const;
  std::vector<float> decode() const;
};

}  // namespace isobit
