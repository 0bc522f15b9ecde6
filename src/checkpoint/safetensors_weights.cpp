// The text model's tensors, gathered from one safetensors file or from the shards of an index.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"
#include "checkpoint/fp8_scales.h"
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

// Where a matrix lies in a tensor that holds all of a layer's experts, with gate above up.
struct FusedPlace {
  std::string name;
  int expert = 0;
  int parts = 1;
  int part = 0;
};

std::optional<FusedPlace> fused_place(std::string_view name) {
  constexpr std::string_view kExperts = ".experts.";
  const size_t at = name.find(kExperts);
  if (at == std::string_view::npos) return std::nullopt;
  FusedPlace place{.name = std::string(name.substr(0, at + kExperts.size()))};
  std::from_chars(name.data() + place.name.size(), name.data() + name.size(), place.expert);
  const bool is_down = name.ends_with("down_proj.weight");
  place.name += is_down ? "down_proj" : "gate_up_proj";
  place.parts = is_down ? 1 : 2;
  place.part = name.ends_with("up_proj.weight") ? 1 : 0;
  return place;
}

class SafetensorsWeights final : public Weights {
 public:
  SafetensorsWeights(ModelFiles& files, ModelConfig& config)
      : folder_(files.folder()), quantization_(config.quantization), experts_(config.mixture.experts) {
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
    const Slice slice = locate(name, shape);
    const StoredTensor whole = stored(slice.name);
    require(whole.shape == slice.shape, "{}: {} has the shape {}, but config.json calls for {}",
            tensors_.at(slice.name).file->path(), slice.name, whole.shape, slice.shape);
    const size_t bytes = stored_bytes(whole.format, checked_product(shape, name));
    StoredTensor tensor{.name = name,
                        .format = whole.format,
                        .shape = std::move(shape),
                        .bytes = whole.bytes.subspan(slice.index * bytes, bytes)};
    if (const auto scales = scales_of(tensor, slice)) tensor.scales = scales->blank_grid();
    return tensor;
  }

  void read(StoredTensor& tensor) override {
    if (const auto scales = scales_of(tensor, locate(tensor.name, tensor.shape))) scales->read(tensor.scales);
  }

  void release(const StoredTensor& tensor) override { MappedFile::evict(tensor.bytes); }

 private:
  struct Location {
    const SafetensorsFile* file;
    const SafetensorsFile::Entry* entry;
  };

  // One of the equal parts of a stored tensor. Only fused experts have more than one.
  struct Slice {
    std::string name;
    std::vector<int64_t> shape;
    int index = 0;
  };

  Slice locate(const std::string& name, const std::vector<int64_t>& shape) const {
    if (tensors_.contains(name)) return {name, shape};
    const auto fused = fused_place(name);
    require(fused && tensors_.contains(fused->name), "the weights in {} have no tensor {}, which config.json calls for",
            folder_, name);
    return {fused->name, {experts_, fused->parts * shape[0], shape[1]}, fused->expert * fused->parts + fused->part};
  }

  StoredTensor stored(const std::string& name) const {
    const auto [file, entry] = tensors_.at(name);
    const auto format = find_format(entry->dtype);
    if (!format || block_values(*format) > 1) {
      fail("{}: {} has the type {:?}; use the model's BF16, F16, F32 or FP8 (E4M3) weights, or a GGUF", file->path(),
           name, entry->dtype);
    }
    return {.name = name, .format = *format, .shape = entry->shape, .bytes = entry->bytes};
  }

  std::optional<Fp8Scales> scales_of(const StoredTensor& tensor, const Slice& slice) const {
    if (!std::holds_alternative<Fp8>(tensor.format) || tensor.shape.size() != 2) return std::nullopt;
    for (const char* suffix : {"_scale_inv", "_scale"}) {
      if (!tensors_.contains(slice.name + suffix)) continue;
      return Fp8Scales(stored(slice.name + suffix), slice.shape,
                       {.first = slice.index * tensor.shape[0], .count = tensor.shape[0]}, quantization_);
    }
    require(quantization_.scheme.empty(),
            "the weights in {0} have no {1}_scale_inv or {1}_scale for the FP8 tensor {1}", folder_, slice.name);
    return std::nullopt;
  }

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
  QuantizationConfig quantization_;
  int experts_;
  std::map<std::string, SafetensorsFile> files_;
  std::map<std::string, Location> tensors_;
};

}  // namespace

std::unique_ptr<Weights> open_safetensors(ModelFiles& files, ModelConfig& config) {
  return std::make_unique<SafetensorsWeights>(files, config);
}

}  // namespace isobit
