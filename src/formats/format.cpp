#include "formats/format.h"

#include <array>
#include <cstring>

#include "base/sizes.h"

namespace isobit {

std::string_view format_name(const Format& format) {
  return std::visit([]<typename Block>(const Block&) { return Block::kName; }, format);
}

std::optional<Format> find_format(std::string_view name) {
  for (const Format& format : kFormats) {
    if (format_name(format) == name) return format;
  }
  return std::nullopt;
}

int block_values(const Format& format) {
  return std::visit([]<typename Block>(const Block&) { return Block::kValues; }, format);
}

size_t stored_bytes(const Format& format, int64_t values) {
  return std::visit(
      [&]<typename Block>(const Block&) {
        return checked_product(std::array<int64_t, 2>{values / Block::kValues, sizeof(Block)}, "a tensor");
      },
      format);
}

void StoredTensor::decode(int64_t first, std::span<float> out) const {
  std::visit(
      [&]<typename Block>(Block block) {
        const std::byte* next = bytes.data() + first / Block::kValues * sizeof(Block);
        for (size_t done = 0; done < out.size(); done += Block::kValues, next += sizeof(Block)) {
          std::memcpy(&block, next, sizeof(Block));
          for (int i = 0; i < Block::kValues; ++i) out[done + i] = block.decode(i);
        }
      },
      format);
  if (scales.values.empty()) return;
  for (int64_t i = 0; i < std::ssize(out); ++i) out[i] *= scales.at((first + i) / shape[1], (first + i) % shape[1]);
}

std::vector<float> StoredTensor::decode() const {
  std::vector<float> values(checked_product(shape, name));
  decode(0, values);
  return values;
}

}  // namespace isobit
