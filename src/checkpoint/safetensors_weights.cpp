// The text model's tensors, gathered from one safetensors file or from the shards of an index.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "checkpoint/safetensors_file.h"
#include "checkpoint/weights.h"

namespace isobit {
namespace {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";
constexpr const char* kEmbedding = "embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";

// Wrappers nest the text model under "model" and "language_model", in either order.
std::string_view without_prefix(std::string_view name) {
  while (name.starts_with("model.") || name.starts_with("language_model.")) name.remove_prefix(name.find('.') + 1);
  return name;
}

bool is_in_text_model(std::string_view stored_name) {
  constexpr std::array kParts{"embed_tokens.", "layers.", "norm.", "lm_head."};
  return std::ranges::any_of(kParts, [&](const char* part) { return without_prefix(stored_name).starts_with(part); });
}

// Works in pieces, so that the two never stay resident.
bool same_bytes(std::span<const std::byte> left, std::span<const std::byte> right) {
  constexpr size_t kPiece = 16 << 20;
  bool same = left.size() == right.size();
  for (size_t done = 0; same && done < left.size(); done += kPiece) {
    const size_t size = std::min(kPiece, left.size() - done);
    same = std::memcmp(&left[done], &right[done], size) == 0;
    MappedFile::evict(left.subspan(done, size));
    MappedFile::evict(right.subspan(done, size));
  }
  return same;
}

class SafetensorsWeights final : public Weights {
 public:
  SafetensorsWeights(ModelFiles& files, ModelConfig& config) : folder_(files.folder()) {
    if (files.fetch(kSingleFile)) {
      const SafetensorsFile& file = open(files, kSingleFile);
      for (const auto& [name, entry] : file.entries()) add(file, name);
    } else if (files.fetch(kIndexFile)) {
      for (const auto& [name, shard] : read_safetensors_index(files.folder() / kIndexFile)) {
        if (is_in_text_model(name)) add(open(files, shard), name);
      }
    } else {
      files.fail_for_lack_of(fmt::format("{} or {} (only safetensors weights are supported)", kSingleFile, kIndexFile));
    }
    if (config.tied_embeddings) config.tied_embeddings = tie_embeddings();
  }

  StoredTensor tensor(const std::string& name, std::vector<int64_t> shape) override {
    const auto found = tensors_.find(name);
    require(found != tensors_.end(), "the weights in {} have no tensor {}, which config.json calls for", folder_, name);
    const auto [file, entry] = found->second;
    const auto format = find_format(entry->dtype);
    if (!format) {
      fail("{}: {} has the type {:?}; use the model's BF16, F16 or F32 weights", file->path(), name, entry->dtype);
    }
    require(entry->shape == shape, "{}: {} has the shape {}, but config.json calls for {}", file->path(), name,
            entry->shape, shape);
    return {.name = name, .format = *format, .shape = std::move(shape), .bytes = entry->bytes};
  }

  void release(const StoredTensor& tensor) override { MappedFile::evict(tensor.bytes); }

 private:
  struct Location {
    const SafetensorsFile* file;
    const SafetensorsFile::Entry* entry;
  };

  const SafetensorsFile& open(ModelFiles& files, const std::string& name) {
    if (!files_.contains(name) && !files.fetch(name)) {
      files.fail_for_lack_of(fmt::format("{}, which {} lists", name, kIndexFile));
    }
    return files_.try_emplace(name, files.folder() / name).first->second;
  }

  void add(const SafetensorsFile& file, const std::string& stored_name) {
    const auto found = file.entries().find(stored_name);
    require(found != file.entries().end(), "{} has no tensor {:?}, though {} says so; the two are from different saves",
            file.path(), stored_name, kIndexFile);
    const std::string name(without_prefix(stored_name));
    const bool is_new = tensors_.try_emplace(name, Location{.file = &file, .entry = &found->second}).second;
    require(is_new, "{}: the tensor {:?} is stored twice, under different prefixes", file.path(), name);
  }

  // A tied pair may be stored under either name or under both. False if the two differ.
  bool tie_embeddings() {
    const auto head = tensors_.find(kHead);
    if (head == tensors_.end()) return true;
    const auto [embedding, was_missing] = tensors_.try_emplace(kEmbedding, head->second);
    return was_missing || same_bytes(embedding->second.entry->bytes, head->second.entry->bytes);
  }

  std::string folder_;
  std::map<std::string, SafetensorsFile> files_;
  std::map<std::string, Location> tensors_;
};

}  // namespace

std::unique_ptr<Weights> open_safetensors(ModelFiles& files, ModelConfig& config) {
  return std::make_unique<SafetensorsWeights>(files, config);
}

}  // namespace isobit
