// One safetensors file: an 8-byte length, a JSON header of that length, and the tensors' bytes end to end.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/files.h"

namespace isobit {

class SafetensorsFile {
 public:
  struct Entry {
    std::string dtype;  // any at all: only a tensor that is used needs a known one
    std::vector<int64_t> shape;
    std::span<const std::byte> bytes;
  };

  // Maps the file and checks its header against its size.
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::string& path() const { return path_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }

 private:
  std::string path_;
  MappedFile file_;
  std::map<std::string, Entry> entries_;
};

// The weight_map of an index: for each tensor, a file that is inside the index's folder.
std::map<std::string, std::string> read_safetensors_index(const std::filesystem::path& path);

}  // namespace isobit
