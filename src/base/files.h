#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace isobit {

// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }

  // Drops a part from resident memory. It stays readable.
  static void evict(std::span<const std::byte> part);

 private:
  std::span<const std::byte> bytes_;
};

// The file's text, less any byte-order mark.
std::string read_text(const std::filesystem::path& path);

// Fails if `start`, the beginning of the file, shows that Git left a pointer in its place.
void refuse_lfs_pointer(std::string_view start, const std::filesystem::path& path);

}  // namespace isobit
