// A model's files behind one set of tensor names and one config. It knows nothing of back ends.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "formats/format.h"

namespace isobit {

struct CheckpointSource {
  // A folder, a GGUF file or a hub name; with `dummy`, also the name of a built-in shape. Among the GGUF files of a
  // folder or a hub name, an ending such as ":Q4_K_M" chooses.
  std::string model;
  std::string revision = "main";
  bool dummy = false;            // random BF16 weights: only the config is read
  bool headers_only = false;     // of a GGUF on the hub; the caller then reads no tensor and no text
  std::string config_overrides;  // a JSON object that is merged over config.json; may be empty
  // Called once the config is read, before any weights are downloaded. Throws to refuse the model.
  std::function<void(const std::string& family)> check_family;
};

class Checkpoint {
 public:
  // Downloads what is missing.
  static std::unique_ptr<Checkpoint> open(const CheckpointSource& source);
  virtual ~Checkpoint() = default;

  virtual const ModelConfig& config() const = 0;
  virtual const GenerationConfig& generation_config() const = 0;
  // What Tokenizer::load and ChatTemplate::load read: a folder or a GGUF file. Empty for a built-in shape.
  virtual const std::filesystem::path& text_source() const = 0;

  // Names are transformers', less the text model's prefix: "embed_tokens.weight", "layers.0.mlp.up_proj.weight",
  // "norm.weight", "lm_head.weight". Reads no data. Fails if the tensor is missing or has another shape.
  virtual StoredTensor tensor(const std::string& name, std::vector<int64_t> shape) = 0;
  // Call just before using a tensor's bytes, of which only the size is right until then. It rearranges what the file
  // holds in another order than transformers does, and points `tensor` at the result, which lasts until release().
  virtual void read(StoredTensor& tensor) = 0;
  // Says that a tensor has been copied, so that its pages need not stay resident.
  virtual void release(const StoredTensor& tensor) = 0;
};

// As Checkpoint::text_source, for a model whose weights are not wanted.
std::filesystem::path find_text_source(const std::string& model, const std::string& revision);

// Real models whose shapes are built in, by hub name, for benchmarks that download nothing.
std::vector<std::string_view> built_in_shapes();

}  // namespace isobit
