// Where a checkpoint's tensors come from.
#pragma once

#include <memory>

#include "checkpoint/config.h"
#include "checkpoint/model_files.h"
#include "formats/format.h"

namespace isobit {

class GgufModel;

// As Checkpoint's methods of the same names.
class Weights {
 public:
  virtual ~Weights() = default;
  virtual StoredTensor tensor(const std::string& name, std::vector<int64_t> shape) = 0;
  virtual void read(StoredTensor& /*tensor*/) {}
  virtual void release(const StoredTensor& tensor) = 0;
};

// Unties the config's embeddings if the files hold an output head that differs from them, as transformers does.
std::unique_ptr<Weights> open_safetensors(ModelFiles& files, ModelConfig& config);

std::unique_ptr<Weights> open_gguf_weights(std::unique_ptr<GgufModel> model, const ModelConfig& config);

std::unique_ptr<Weights> make_dummy_weights(const ModelConfig& config);

}  // namespace isobit
