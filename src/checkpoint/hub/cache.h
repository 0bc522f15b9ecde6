// One model's part of the standard hub cache, which huggingface_hub reads and writes too:
//   models--OWNER--NAME/refs/REVISION           holds a commit
//   models--OWNER--NAME/blobs/ETAG              a whole file; ETAG.incomplete until then
//   models--OWNER--NAME/snapshots/COMMIT/FILE   links to a blob
//   models--OWNER--NAME/.no_exist/COMMIT/FILE   records that there is no such file
//   .locks/models--OWNER--NAME/ETAG.lock
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace isobit {

using OpenFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// A download, which may have begun in an earlier run.
class PartialBlob {
 public:
  explicit PartialBlob(const std::filesystem::path& blob);

  uint64_t size() const { return size_; }
  // Replaces everything from `offset` on.
  void write(uint64_t offset, std::string_view bytes);
  void require_room_for(uint64_t total) const;
  // Gives the file its final name, once its bytes are on the disk.
  void publish();

 private:
  std::filesystem::path blob_;
  std::filesystem::path path_;
  OpenFile file_;
  uint64_t size_;
};

bool is_commit(std::string_view text);

// Callers check model names, revisions, commits and file names before they come here.
class HubCache {
 public:
  HubCache(const std::filesystem::path& root, const std::string& model);

  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  // The commit that `revision` last stood for, if any of its files are here.
  std::optional<std::string> find_commit(const std::string& revision) const;
  bool has_file(const std::string& commit, const std::string& name) const;
  bool knows_absent(const std::string& commit, const std::string& name) const;

  // These two do nothing in a read-only cache.
  void record_commit(const std::string& revision, const std::string& commit) const;
  void record_absent(const std::string& commit, const std::string& name) const;

  // Calls `download` unless the blob is here already, or another process brings it meanwhile.
  void add_file(const std::string& commit, const std::string& name, const std::string& etag,
                const std::function<void(PartialBlob&)>& download) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace isobit
