// decode_blocks TYPE FILE writes the float32 values of a file of blocks to stdout, for Python to compare.
#include <cstdio>

#include "base/files.h"
#include "formats/format.h"

int main(int count, char** arguments) {
  using namespace isobit;
  const std::optional<Format> format = count == 3 ? find_format(arguments[1]) : std::nullopt;
  if (!format) return 2;
  const MappedFile file(arguments[2]);
  const int64_t block = block_values(*format);
  const int64_t blocks = static_cast<int64_t>(file.bytes().size() / stored_bytes(*format, block));
  const std::vector<float> values =
      StoredTensor{.format = *format, .shape = {blocks, block}, .bytes = file.bytes()}.decode();
  return std::fwrite(values.data(), sizeof(float), values.size(), stdout) == values.size() ? 0 : 1;
}
