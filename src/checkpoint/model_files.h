// A model's files, in a local folder or on the hub.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace isobit {

class ModelFiles {
 public:
  // `model` is a folder, if one of that name exists, or else a hub name.
  static std::unique_ptr<ModelFiles> open(const std::string& model, const std::string& revision);
  virtual ~ModelFiles() = default;

  virtual const std::filesystem::path& folder() const = 0;
  // Brings the file into folder(). False if the model has no such file.
  virtual bool fetch(const std::string& name) = 0;
  // Says that the model lacks `what`, and why that may be.
  [[noreturn]] virtual void fail_for_lack_of(std::string_view what) const = 0;
};

// Whether a name that came from outside is a relative path that cannot leave the folder it is joined to.
bool stays_inside(std::string_view name);

// Fails if `start`, the beginning of the file, shows that Git left a pointer in its place.
void refuse_lfs_pointer(std::string_view start, const std::filesystem::path& path);

}  // namespace isobit
