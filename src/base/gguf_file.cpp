#include "base/gguf_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.h"
#include "base/sizes.h"

namespace isobit {
namespace {

// Far above any real file.
constexpr uint64_t kMaxEntries = 1 << 16;
constexpr uint64_t kMaxItems = 1 << 22;
constexpr uint32_t kMaxDimensions = 4;

constexpr uint32_t kText = 8;
constexpr uint32_t kList = 9;

template <typename T>
T load(const std::byte* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

struct NumberType {
  size_t bytes = 0;
  double (*read)(const std::byte*) = nullptr;
};

template <typename T>
constexpr NumberType kNumber{sizeof(T), [](const std::byte* bytes) { return static_cast<double>(load<T>(bytes)); }};

// By the file's type ids. The gaps are kText and kList.
constexpr std::array kNumberTypes{kNumber<uint8_t>,  kNumber<int8_t>,  kNumber<uint16_t>, kNumber<int16_t>,
                                  kNumber<uint32_t>, kNumber<int32_t>, kNumber<float>,    kNumber<uint8_t>,
                                  NumberType{},      NumberType{},     kNumber<uint64_t>, kNumber<int64_t>,
                                  kNumber<double>};

template <typename T>
std::optional<T> only_item(const GgufFile& file, std::string_view key, const std::vector<T>& items) {
  require(items.size() <= 1, "{}: {} must be one value, not a list", file.path(), key);
  return items.empty() ? std::nullopt : std::optional(items[0]);
}

}  // namespace

class GgufFile::Cursor {
 public:
  Cursor(const GgufFile& file, uint64_t offset) : file_(file), offset_(offset) {}

  uint64_t offset() const { return offset_; }

  const std::byte* take(uint64_t size) {
    const std::byte* start = file_.part(offset_, size).data();
    offset_ += size;
    return start;
  }

  template <typename T>
  T read() {
    return load<T>(take(sizeof(T)));
  }

  std::string_view text() {
    const auto size = read<uint64_t>();
    return {reinterpret_cast<const char*>(take(size)), size};
  }

 private:
  const GgufFile& file_;
  uint64_t offset_;
};

GgufFile::GgufFile(const std::filesystem::path& path) : path_(path), file_(path) {
  const std::string_view start(reinterpret_cast<const char*>(file_.bytes().data()), file_.bytes().size());
  refuse_lfs_pointer(start, path);
  constexpr std::string_view kMagic = "GGUF";
  require(start.starts_with(kMagic),
          "{} is not a GGUF file; give one, or the folder that holds config.json and the safetensors files", path_);
  Cursor cursor(*this, kMagic.size());
  const auto version = cursor.read<uint32_t>();
  require(version == 0 || version % (1 << 24) != 0, "{} is big-endian; use a little-endian GGUF file", path_);
  require(version == 2 || version == 3, "{} has GGUF version {}; versions 2 and 3 are supported", path_, version);

  const auto tensors = cursor.read<uint64_t>();
  const auto keys = cursor.read<uint64_t>();
  if (std::max(tensors, keys) > kMaxEntries) {
    fail_damaged(fmt::format("it claims {} tensors and {} keys, and {} is the limit", tensors, keys, kMaxEntries));
  }
  for (uint64_t i = 0; i < keys; ++i) {
    const std::string_view key = cursor.text();
    const bool is_new = values_.emplace(key, skip_value(cursor, key)).second;
    if (!is_new) fail_damaged(fmt::format("it has the key {:?} twice", excerpt(key)));
  }
  const uint64_t alignment = count("general.alignment").value_or(32);
  if (!std::has_single_bit(alignment)) fail_damaged("general.alignment is not a power of two");
  for (uint64_t i = 0; i < tensors; ++i) tensors_.push_back(read_tensor(cursor, alignment));
  data_start_ = round_up(cursor.offset(), alignment);
}

GgufFile::Value GgufFile::skip_value(Cursor& cursor, std::string_view key) const {
  Value value{.type = cursor.read<uint32_t>(), .items = 1};
  if (value.type == kList) value = {.type = cursor.read<uint32_t>(), .items = cursor.read<uint64_t>()};
  if (value.type == kList || value.type >= kNumberTypes.size()) {
    fail_damaged(fmt::format("the value of {:?} has no valid type", excerpt(key)));
  }
  if (value.items > kMaxItems) {
    fail_damaged(fmt::format("{:?} claims {} items, and {} is the limit", excerpt(key), value.items, kMaxItems));
  }
  value.offset = cursor.offset();
  cursor.take(value.items * kNumberTypes[value.type].bytes);
  for (uint64_t i = 0; value.type == kText && i < value.items; ++i) cursor.text();
  return value;
}

GgufFile::Tensor GgufFile::read_tensor(Cursor& cursor, uint64_t alignment) const {
  Tensor tensor{.name = cursor.text()};
  const auto require_sound = [&](bool holds, std::string_view what) {
    if (!holds) fail_damaged(fmt::format("the tensor {:?} has an impossible {}", excerpt(tensor.name), what));
  };
  const auto dimensions = cursor.read<uint32_t>();
  require_sound(dimensions >= 1 && dimensions <= kMaxDimensions, "shape");
  for (uint32_t i = 0; i < dimensions; ++i) tensor.shape.insert(tensor.shape.begin(), cursor.read<int64_t>());
  require_sound(std::ranges::min(tensor.shape) > 0, "shape");
  tensor.type = cursor.read<uint32_t>();
  tensor.offset = cursor.read<uint64_t>();
  require_sound(tensor.offset % alignment == 0 && std::in_range<int64_t>(tensor.offset), "offset");
  return tensor;
}

const GgufFile::Value* GgufFile::find(std::string_view key, bool is_text) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return nullptr;
  require((found->second.type == kText) == is_text, "{}: {} must be {}", path_, key, is_text ? "text" : "a number");
  return &found->second;
}

std::vector<std::string_view> GgufFile::texts(std::string_view key) const {
  const Value* value = find(key, /*is_text=*/true);
  if (value == nullptr) return {};
  Cursor cursor(*this, value->offset);
  std::vector<std::string_view> items(value->items);
  for (std::string_view& item : items) item = cursor.text();
  return items;
}

std::vector<double> GgufFile::numbers(std::string_view key) const {
  const Value* value = find(key, /*is_text=*/false);
  if (value == nullptr) return {};
  const NumberType& type = kNumberTypes[value->type];
  Cursor cursor(*this, value->offset);
  std::vector<double> items(value->items);
  for (double& item : items) {
    item = type.read(cursor.take(type.bytes));
    require(std::isfinite(item), "{}: {} must be finite, not {}", path_, key, item);
  }
  return items;
}

std::optional<std::string_view> GgufFile::text(std::string_view key) const { return only_item(*this, key, texts(key)); }

std::optional<double> GgufFile::number(std::string_view key) const { return only_item(*this, key, numbers(key)); }

std::optional<int> GgufFile::count(std::string_view key) const {
  const std::optional<double> value = number(key);
  if (!value) return std::nullopt;
  constexpr int kMost = std::numeric_limits<int>::max();
  require(*value >= 0 && *value <= kMost && std::trunc(*value) == *value,
          "{}: {} must be a whole number from 0 to {}, not {}", path_, key, kMost, *value);
  return static_cast<int>(*value);
}

std::optional<int> GgufFile::token_id(std::string_view name) const {
  const std::string key = fmt::format("tokenizer.ggml.{}_token_id", name);
  // Some converters write -1, with or without a sign, for a token that the model lacks.
  const std::optional<double> id = number(key);
  return id == -1 || id == std::numeric_limits<uint32_t>::max() ? std::nullopt : count(key);
}

std::span<const std::byte> GgufFile::bytes_of(const Tensor& tensor, uint64_t size) const {
  return part(data_start_ + tensor.offset, size);
}

std::span<const std::byte> GgufFile::part(uint64_t offset, uint64_t size) const {
  const auto bytes = file_.bytes();
  require(offset <= bytes.size() && size <= bytes.size() - offset,
          "{} is cut short: it has {} bytes, and its header calls for more; download or copy it again", path_,
          bytes.size());
  return bytes.subspan(offset, size);
}

void GgufFile::fail_damaged(std::string_view cause) const {
  fail("{} is damaged: {}; download or copy it again", path_, cause);
}

}  // namespace isobit
