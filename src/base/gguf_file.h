// The container of one GGUF file: typed metadata, a list of tensors, and their data. What the keys and the tensor types
// mean is left to the two layers that read them, checkpoint and text.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace isobit {

// The values of tokenizer.ggml.token_type.
enum GgufTokenType : uint8_t { kNormalToken = 1, kUnknownToken, kControlToken, kUserToken, kUnusedToken, kByteToken };

// As much of a name from a file as a message should quote.
constexpr std::string_view excerpt(std::string_view name) { return name.substr(0, 100); }

class GgufFile {
 public:
  struct Tensor {
    std::string_view name;
    std::vector<int64_t> shape;  // outermost first, which is the reverse of the file's order
    uint32_t type;
    uint64_t offset;
  };

  // Maps the file and reads its header. Views last as long as this does.
  explicit GgufFile(const std::filesystem::path& path);

  const std::string& path() const { return path_; }

  // A value of another kind is an error. Numbers are finite, and a flag counts as 0 or 1.
  std::optional<std::string_view> text(std::string_view key) const;
  std::optional<double> number(std::string_view key) const;
  std::optional<int> count(std::string_view key) const;
  // Of "bos", "eos" and the like.
  std::optional<int> token_id(std::string_view name) const;
  // A lone value counts as a list of one, and a missing one as an empty list.
  std::vector<std::string_view> texts(std::string_view key) const;
  std::vector<double> numbers(std::string_view key) const;

  const std::vector<Tensor>& tensors() const { return tensors_; }
  std::span<const std::byte> bytes_of(const Tensor& tensor, uint64_t size) const;

  [[noreturn]] void fail_damaged(std::string_view cause) const;

 private:
  class Cursor;

  struct Value {
    uint32_t type;  // of each item
    uint64_t items;
    uint64_t offset;
  };

  Value skip_value(Cursor& cursor, std::string_view key) const;
  Tensor read_tensor(Cursor& cursor, uint64_t alignment) const;
  const Value* find(std::string_view key, bool is_text) const;
  std::span<const std::byte> part(uint64_t offset, uint64_t size) const;

  std::string path_;
  MappedFile file_;
  std::map<std::string_view, Value> values_;
  std::vector<Tensor> tensors_;
  uint64_t data_start_ = 0;
};

}  // namespace isobit
