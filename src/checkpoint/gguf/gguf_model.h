// A model in GGUF, in one file or split over several, under GGUF's own names.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <string_view>

#include "base/gguf_file.h"
#include "checkpoint/model_files.h"
#include "formats/format.h"

namespace isobit {

class GgufModel {
 public:
  using Tensors = std::map<std::string, StoredTensor, std::less<>>;

  enum class Fetch : uint8_t { kHeaders, kWhole };

  // Fetches the file `name` and its other parts, and checks the architecture and every tensor's type and extent.
  GgufModel(ModelFiles& files, const std::string& name, Fetch fetch);

  // The first part holds the metadata.
  const GgufFile& metadata() const { return parts_.front(); }
  const std::string& path() const { return metadata().path(); }
  std::string_view architecture() const { return architecture_; }
  // As ModelConfig names it.
  std::string_view family() const { return family_; }

  const Tensors& tensors() const { return tensors_; }
  const StoredTensor& tensor(std::string_view name) const;

 private:
  void add_tensors(const GgufFile& part);

  std::deque<GgufFile> parts_;
  std::string_view architecture_;
  std::string_view family_;
  Tensors tensors_;
};

}  // namespace isobit
