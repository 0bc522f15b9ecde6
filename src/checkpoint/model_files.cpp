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
  bool has(const std::string& name) override {
    std::error_code ignored;
    return fs::symlink_status(folder_ / name, ignored).type() != fs::file_type::not_found;
  }

  bool fetch(const std::string& name) override { return has(name); }
  std::vector<std::string> list() override { return list_folder(folder_); }

  [[noreturn]] void fail_for_lack_of(std::string_view what) const override {
    fail("the folder {} has no {}", folder_.string(), what);
  }

 private:
  fs::path folder_;
};

}  // namespace

std::unique_ptr<ModelFiles> ModelFiles::open(const std::string& model, const std::string& revision) {
  std::error_code ignored;
  if (fs::is_directory(model, ignored)) return std::make_unique<LocalFolder>(model);
  require(is_hub_name(model), "there is no folder {:?}, and a hub name has the form OWNER/NAME", model);
  return open_hub_files(model, revision.empty() ? "main" : revision);
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied, error);
  for (; !error && entry != fs::end(entry); entry.increment(error)) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    std::error_code ignored;
    if (!entry->is_directory(ignored)) names.push_back(entry->path().lexically_relative(folder));
  }
  return names;
}

bool stays_inside(std::string_view name) {
  const fs::path path(name);
  const auto is_plain = [](const fs::path& part) { return !part.empty() && part != ".."; };
  const auto is_control = [](unsigned char letter) { return std::iscntrl(letter) != 0; };
  return !name.empty() && path.is_relative() && std::ranges::all_of(path, is_plain) &&
         std::ranges::none_of(name, is_control);
}

}  // namespace isobit
