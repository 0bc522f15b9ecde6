#include "checkpoint/safetensors_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"
#include "checkpoint/model_files.h"
#include "formats/format.h"

namespace isobit {
namespace {

// Its objects are trees, so many keys parse quickly. Nothing here copies or prints a value, which would recurse.
using SortedJson = nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

[[noreturn]] void fail_damaged(const std::string& path, std::string_view cause) {
  fail("{} is damaged: {}; download or copy it again", path, cause);
}

void require_bytes(const std::string& path, uint64_t size, uint64_t needed) {
  require(size >= needed, "{} is cut short: it has {} bytes and needs {}; download or copy it again", path, size,
          needed);
}

std::string_view header_of(std::string_view file, const std::string& path) {
  refuse_lfs_pointer(file, path);
  uint64_t length = 0;
  require_bytes(path, file.size(), sizeof length);
  std::memcpy(&length, file.data(), sizeof length);
  require(length <= kMaxHeaderBytes, "{} is not a safetensors file; download or copy it again", path);
  require_bytes(path, file.size(), sizeof length + length);
  return file.substr(sizeof length, length);
}

bool is_list_of_sizes(const SortedJson& list) {
  return list.is_array() && std::ranges::all_of(list, [](const SortedJson& size) {
           return size.is_number_unsigned() && size.get<int64_t>() >= 0;
         });
}

bool describes_a_tensor(SortedJson& entry) {
  if (!entry.is_object() || !entry["dtype"].is_string() || !is_list_of_sizes(entry["shape"])) return false;
  const SortedJson& offsets = entry["data_offsets"];
  return is_list_of_sizes(offsets) && offsets.size() == 2 && offsets[0].get<int64_t>() <= offsets[1].get<int64_t>();
}

// The tensors must fill the rest of the file, with no gap and no overlap.
void check_layout(SortedJson& header, const std::string& path, uint64_t data_start, uint64_t file_size) {
  std::vector<std::pair<uint64_t, uint64_t>> extents;
  for (const auto& [name, entry] : header.items()) {
    if (!describes_a_tensor(entry)) fail_damaged(path, fmt::format("its header's entry for {:?} is malformed", name));
    extents.emplace_back(entry["data_offsets"][0], entry["data_offsets"][1]);
  }
  std::ranges::sort(extents);
  uint64_t filled = 0;
  for (const auto& [begin, end] : extents) {
    if (begin != filled) fail_damaged(path, "its tensors overlap or leave a gap");
    filled = end;
  }
  require_bytes(path, file_size, data_start + filled);
  if (file_size > data_start + filled) fail_damaged(path, "it has bytes after its last tensor");
}

void check_size(const std::string& name, const SafetensorsFile::Entry& entry, const std::string& path) {
  const auto format = find_format(entry.dtype);
  if (!format) return;
  const int64_t values = checked_product(entry.shape, path);
  if (std::cmp_greater(values, entry.bytes.size()) || stored_bytes(*format, values) != entry.bytes.size()) {
    fail_damaged(path, fmt::format("{:?} has {} bytes, which is wrong for {} {}", name, entry.bytes.size(), entry.dtype,
                                   entry.shape));
  }
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : path_(path), file_(path) {
  const auto bytes = file_.bytes();
  const std::string_view text = header_of({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, path_);
  SortedJson header = SortedJson::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) fail_damaged(path_, "its header is not a JSON object");
  header.erase("__metadata__");
  const size_t data_start = sizeof(uint64_t) + text.size();
  check_layout(header, path_, data_start, bytes.size());
  for (const auto& [name, described] : header.items()) {
    const size_t begin = described["data_offsets"][0];
    const size_t end = described["data_offsets"][1];
    Entry entry{.dtype = described["dtype"].get<std::string>(),
                .shape = described["shape"].get<std::vector<int64_t>>(),
                .bytes = bytes.subspan(data_start + begin, end - begin)};
    check_size(name, entry, path_);
    entries_.emplace(name, std::move(entry));
  }
}

std::map<std::string, std::string> read_safetensors_index(const std::filesystem::path& path) {
  const std::string text = read_text(path);
  refuse_lfs_pointer(text, path);
  SortedJson index = SortedJson::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!index.is_object() || !index["weight_map"].is_object()) fail_damaged(path, "it is not JSON with a weight_map");
  std::map<std::string, std::string> shards;
  for (const auto& [name, shard] : index["weight_map"].items()) {
    require(shard.is_string() && stays_inside(shard.get<std::string>()),
            "{}: the shard of {:?} must be a file inside the model's folder", path.string(), name);
    shards.emplace(name, shard.get<std::string>());
  }
  return shards;
}

}  // namespace isobit
