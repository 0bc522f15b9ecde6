#include "checkpoint/hub/cache.h"

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>

#include "base/error.h"
#include "base/sizes.h"
#include "checkpoint/hub/settings.h"

namespace isobit {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kCacheRemedy = "HF_HUB_CACHE moves the cache";

std::error_code last_error() { return {errno, std::generic_category()}; }

void check_written(std::error_code error, const fs::path& path) {
  if (error) fail("cannot write {}: {}; {}", path.string(), error.message(), kCacheRemedy);
}

void make_parents(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  check_written(error, path.parent_path());
}

OpenFile open_to_append(const fs::path& path) {
  make_parents(path);
  OpenFile file(std::fopen(path.c_str(), "abe"), [](std::FILE* open) { return std::fclose(open); });
  if (!file) check_written(last_error(), path);
  return file;
}

// Held until the file is closed.
OpenFile take_lock(const fs::path& path, std::string_view name) {
  OpenFile file = open_to_append(path);
  if (flock(fileno(file.get()), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return file;
  fmt::print(stderr, "Waiting for another process that is downloading {}\n", name);
  while (flock(fileno(file.get()), LOCK_EX) != 0) {
    if (errno != EINTR) check_written(last_error(), path);
  }
  return file;
}

// Readers see the old text or the new, never a part.
void try_to_write(const fs::path& path, std::string_view text) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const fs::path draft = fmt::format("{}.{:08x}.tmp", path.string(), std::random_device()());
  if (std::ofstream(draft) << text << std::flush) fs::rename(draft, path, ignored);
  fs::remove(draft, ignored);
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

bool is_blob_name(std::string_view etag) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_';
  };
  return !etag.empty() && etag.size() <= 128 && std::ranges::all_of(etag, is_plain);
}

std::string folder_name(std::string model) {
  if (const size_t slash = model.find('/'); slash != std::string::npos) model.replace(slash, 1, "--");
  return "models--" + model;
}

}  // namespace

PartialBlob::PartialBlob(const fs::path& blob)
    : blob_(blob), path_(blob.string() + ".incomplete"), file_(open_to_append(path_)), size_(fs::file_size(path_)) {
  std::setvbuf(file_.get(), nullptr, _IONBF, 0);
}

void PartialBlob::write(uint64_t offset, std::string_view bytes) {
  require(offset <= size_, "the hub skipped part of a file; try again");
  if (offset < size_ && ftruncate(fileno(file_.get()), static_cast<off_t>(offset)) != 0) {
    check_written(last_error(), path_);
  }
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) check_written(last_error(), path_);
  size_ = offset + bytes.size();
}

void PartialBlob::require_room_for(uint64_t total) const {
  std::error_code error;
  const fs::space_info space = fs::space(path_, error);
  // Some network file systems report no capacity at all.
  if (error || space.capacity == 0) return;
  require(total <= size_ + space.available, "the download needs {} in {}, which has {} free; {}",
          format_bytes(total - size_), path_.parent_path().string(), format_bytes(space.available), kCacheRemedy);
}

void PartialBlob::publish() {
  if (fdatasync(fileno(file_.get())) != 0 || std::rename(path_.c_str(), blob_.c_str()) != 0) {
    check_written(last_error(), blob_);
  }
}

bool is_commit(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

HubCache::HubCache(const fs::path& root, const std::string& model)
    : folder_(root / folder_name(model)), locks_(root / ".locks" / folder_name(model)) {}

std::optional<std::string> HubCache::find_commit(const std::string& revision) const {
  std::string commit = is_commit(revision) ? revision : read_line_if_present(folder_ / "refs" / revision);
  if (!is_commit(commit) || !is_present(snapshot(commit))) return std::nullopt;
  return commit;
}

bool HubCache::has_file(const std::string& commit, const std::string& name) const {
  return is_present(snapshot(commit) / name);
}

bool HubCache::knows_absent(const std::string& commit, const std::string& name) const {
  return is_present(folder_ / ".no_exist" / commit / name);
}

void HubCache::record_commit(const std::string& revision, const std::string& commit) const {
  if (find_commit(revision) != commit && !is_commit(revision)) try_to_write(folder_ / "refs" / revision, commit);
}

void HubCache::record_absent(const std::string& commit, const std::string& name) const {
  try_to_write(folder_ / ".no_exist" / commit / name, "");
}

void HubCache::add_file(const std::string& commit, const std::string& name, const std::string& etag,
                        const std::function<void(PartialBlob&)>& download) const {
  require(is_blob_name(etag), "the hub gave {} the malformed ETag {:.140?}; check HF_ENDPOINT", name, etag);
  const OpenFile lock = take_lock(locks_ / (etag + ".lock"), name);
  if (has_file(commit, name)) return;
  const fs::path blob = folder_ / "blobs" / etag;
  if (!is_present(blob)) {
    PartialBlob partial(blob);
    download(partial);
    partial.publish();
  }
  const fs::path link = snapshot(commit) / name;
  make_parents(link);
  std::error_code error;
  fs::remove(link, error);  // a link whose blob was deleted
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
  // On a file system without links, huggingface_hub also keeps the file in the snapshot itself.
  if (error) fs::rename(blob, link, error);
  check_written(error, link);
}

}  // namespace isobit
