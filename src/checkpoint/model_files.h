// A model's files, in a local folder or on the hub.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace isobit {

class ModelFiles {
 public:
  // `model` is a folder, if one of that name exists, or else a hub name.
  static std::unique_ptr<ModelFiles> open(const std::string& model, const std::string& revision);
  virtual ~ModelFiles() = default;

  virtual const std::filesystem::path& folder() const = 0;
  virtual bool has(const std::string& name) = 0;
  // The names of its files. If the hub does not list them, those in the cache.
  virtual std::vector<std::string> list() = 0;
  // Brings the file into folder(). False if the model has no such file.
  virtual bool fetch(const std::string& name) = 0;
  // For a file that the model has: the file itself, or where that takes a long download, a stand-in that has its size
  // and its first 32 MiB. The stand-in lasts as long as this object.
  virtual std::filesystem::path fetch_header(const std::string& name) { return folder() / name; }
  // Says that the model lacks `what`, and why that may be.
  [[noreturn]] virtual void fail_for_lack_of(std::string_view what) const = 0;
};

// The files in a folder and in those directly below it, relative to it.
std::vector<std::string> list_folder(const std::filesystem::path& folder);

// Whether a name that came from outside is a relative path that cannot leave the folder it is joined to.
bool stays_inside(std::string_view name);

}  // namespace isobit
