#include "checkpoint/model_files.h"

#include <algorithm>
#include <cctype>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "checkpoint/hub/hub_files.h"

namespace isobit {
namespace {

namespace fs = std::filesystem;

class LocalFolder final : public ModelFiles {
 public:
  explicit LocalFolder(fs::path folder) : folder_(std::move(folder)) {}

  const fs::path& folder() const override { return folder_; }

  // A broken link or a closed folder counts as a file, so that reading it tells the user what is wrong.
  bool fetch(const std::string& name) override {
    std::error_code ignored;
    return fs::symlink_status(folder_ / name, ignored).type() != fs::file_type::not_found;
  }

  [[noreturn]] void fail_for_lack_of(std::string_view what) const override {
    fail("the folder {} has no {}", folder_.string(), what);
  }

 private:
  fs::path folder_;
};

}  // namespace

std::unique_ptr<ModelFiles> ModelFiles::open(const std::string& model, const std::string& revision) {
  std::error_code ignored;
  const fs::file_status status = fs::status(model, ignored);
  if (fs::is_directory(status)) return std::make_unique<LocalFolder>(model);
  require(!fs::exists(status), "{} is a file; give the folder that holds config.json and the safetensors files", model);
  require(is_hub_name(model), "there is no folder {:?}, and a hub name has the form OWNER/NAME", model);
  return open_hub_files(model, revision.empty() ? "main" : revision);
}

bool stays_inside(std::string_view name) {
  const fs::path path(name);
  const auto is_plain = [](const fs::path& part) { return !part.empty() && part != ".."; };
  const auto is_control = [](unsigned char letter) { return std::iscntrl(letter) != 0; };
  return !name.empty() && path.is_relative() && std::ranges::all_of(path, is_plain) &&
         std::ranges::none_of(name, is_control);
}

void refuse_lfs_pointer(std::string_view start, const fs::path& path) {
  require(!start.starts_with("version https://git-lfs"),
          "{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder", path.string());
}

}  // namespace isobit
