// Decides, for each file of a hub model, between the cache and the hub. Only the search for GGUF files needs more
// than the /resolve/ route, which mirrors serve too.
#include "checkpoint/hub/hub_files.h"

#include <algorithm>
#include <cctype>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <list>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <thread>
#include <utility>

#include "base/error.h"
#include "checkpoint/fields.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/http.h"
#include "checkpoint/hub/progress.h"
#include "checkpoint/hub/settings.h"

namespace isobit {
namespace {

constexpr int kAttempts = 5;
constexpr uint64_t kLeastBytesWithProgress = 1 << 20;
constexpr size_t kHeaderBytes = 32 << 20;  // about three times the largest vocabulary
constexpr size_t kMaxListingBytes = 16 << 20;

void back_off(int failures) { std::this_thread::sleep_for(std::chrono::milliseconds(125 << failures)); }

template <typename Request>
HubReply retry(int attempts, const Request& request) {
  for (int attempt = 1;; ++attempt) {
    HubReply reply = request();
    if (!reply.may_pass || attempt == attempts) return reply;
    back_off(attempt);
  }
}

std::vector<std::string> read_listing(std::string_view text) {
  const Json answer = parse_json(text, "the answer");
  require(answer.contains("siblings"), "the answer holds no list");
  std::vector<std::string> names;
  for (const Json& entry : answer["siblings"]) {
    const std::string name = Fields(entry, "the list").text("rfilename").value_or("");
    if (stays_inside(name)) names.push_back(name);
  }
  return names;
}

bool is_name_part(std::string_view part) {
  const auto is_word = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  const auto is_allowed = [&](char letter) { return is_word(letter) || letter == '-' || letter == '.'; };
  return !part.empty() && part.size() <= 96 && is_word(part.front()) && is_word(part.back()) &&
         std::ranges::all_of(part, is_allowed) && part.find("--") == std::string_view::npos;
}

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::error_code error;
    path_ = std::filesystem::temp_directory_path(error) / "isobit-XXXXXX";
    require(!error && mkdtemp(path_.data()) != nullptr, "cannot make a temporary folder; check TMPDIR");
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::filesystem::path path() const { return path_; }

 private:
  std::string path_;
};

class HubFiles final : public ModelFiles {
 public:
  HubFiles(std::string model, std::string revision)
      : model_(std::move(model)),
        revision_(std::move(revision)),
        settings_(HubSettings::from_environment()),
        cache_(settings_.cache, model_),
        connection_(settings_) {
    require(stays_inside(revision_), "--revision must be a branch, a tag or a commit, not {:?}", revision_);
    commit_ = resolve_revision();
    folder_ = cache_.snapshot(commit_);
  }

  const std::filesystem::path& folder() const override { return folder_; }

  bool has(const std::string& name) override { return cache_.has_file(commit_, name) || find_on_hub(name) != nullptr; }

  std::vector<std::string> list() override {
    if (!why_offline_.empty()) return list_folder(folder_);
    try {
      return list_on_hub();
    } catch (const Error& error) {
      why_unlisted_ = fmt::format("; its files cannot be listed ({})", error.what());
      return list_folder(folder_);
    }
  }

  bool fetch(const std::string& name) override {
    if (cache_.has_file(commit_, name)) return true;
    const HubReply* file = find_on_hub(name);
    if (file == nullptr) return false;
    cache_.add_file(commit_, name, file->etag, [&](PartialBlob& partial) { download(name, file->size, partial); });
    return true;
  }

  std::filesystem::path fetch_header(const std::string& name) override {
    const HubReply* file = cache_.has_file(commit_, name) ? nullptr : find_on_hub(name);
    if (file == nullptr || !(file->size > kHeaderBytes)) {
      fetch(name);
      return folder_ / name;
    }
    std::filesystem::path path = stand_ins_.emplace_back().path() / std::filesystem::path(name).filename();
    const bool written = (std::ofstream(path) << download_header(name) << std::flush).good();
    std::error_code error;
    std::filesystem::resize_file(path, *file->size, error);  // the rest is a hole
    require(written && !error, "cannot write {}; check TMPDIR", path.string());
    return path;
  }

  [[noreturn]] void fail_for_lack_of(std::string_view what) const override {
    if (why_offline_.empty()) fail("{} on the hub has no {}{}", model_, what, why_unlisted_);
    fail("the cached copy of {} has no {}, and {}", model_, what, why_offline_);
  }

 private:
  const HubReply* find_on_hub(const std::string& name) {
    if (const auto known = found_.find(name); known != found_.end()) return &known->second;
    if (!why_offline_.empty() || cache_.knows_absent(commit_, name)) return nullptr;
    const HubReply file = ask(commit_, name, kAttempts);
    // Mirrors answer a plain 404, which is too weak to remember.
    if (file.error_code == "EntryNotFound") cache_.record_absent(commit_, name);
    if (file.error_code == "EntryNotFound" || (file.status == 404 && file.error_code.empty())) return nullptr;
    if (!file.problem.empty()) fail_to_download(name, file.problem);
    return &(found_[name] = file);
  }

  std::vector<std::string> list_on_hub() {
    std::string text;
    const auto store = [&](uint64_t /*offset*/, std::string_view bytes) {
      require(text.append(bytes).size() <= kMaxListingBytes, "the list is too long");
    };
    const HubReply reply = retry(kAttempts, [&] {
      text.clear();
      return connection_.get(fmt::format("/api/models/{}/revision/{}", model_, commit_), 0, store);
    });
    require(reply.problem.empty(), "{}", reply.problem);
    return read_listing(text);
  }

  std::string resolve_revision() {
    const std::optional<std::string> cached = cache_.find_commit(revision_);
    if (settings_.offline) {
      why_offline_ = "HF_HUB_OFFLINE forbids downloads";
      if (cached) return *cached;
      fail("{} is not a folder, its revision {} is not in the cache ({}), and {}", model_, revision_,
           settings_.cache.string(), why_offline_);
    }
    const HubReply reply = ask(revision_, "config.json", cached ? 1 : kAttempts);
    if (is_commit(reply.commit) && (reply.problem.empty() || reply.error_code == "EntryNotFound")) {
      cache_.record_commit(revision_, reply.commit);
      return reply.commit;
    }
    if (!cached || reply.error_code == "RevisionNotFound") fail("{}", explain(reply));
    why_offline_ = fmt::format("the hub did not serve it ({})", reply.problem.empty() ? "no commit" : reply.problem);
    fmt::print(stderr, "Using the cached copy of {}, since {}\n", model_, why_offline_);
    return *cached;
  }

  std::string explain(const HubReply& reply) const {
    const char* token_advice =
        settings_.token.empty() ? "set HF_TOKEN to a token that may read it" : "check that your token may read it";
    if (reply.error_code == "RevisionNotFound") {
      return fmt::format("{} has no revision {} on the hub; check --revision", model_, revision_);
    }
    if (reply.error_code == "GatedRepo") {
      return fmt::format("{0} is gated: ask for access at {1}/{0}, then {2}", model_, settings_.endpoint, token_advice);
    }
    // The hub answers alike for a model that is private and for one that does not exist.
    if (reply.status == 401 || reply.status == 403 || reply.status == 404) {
      return fmt::format(
          "{} is neither a folder nor a model that the hub offers ({}); check the spelling or, if it is private, {}",
          model_, reply.problem, token_advice);
    }
    return fmt::format("{} is not a folder or in the cache, and the hub ({}) cannot be reached: {}", model_,
                       settings_.endpoint,
                       reply.problem.empty() ? "its answer names no valid commit; check HF_ENDPOINT" : reply.problem);
  }

  std::string path_of(const std::string& revision, const std::string& name) const {
    std::string path = fmt::format("/{}/resolve/{}", model_, escape_segment(revision));
    for (const auto& segment : std::filesystem::path(name)) path += "/" + escape_segment(segment.native());
    return path;
  }

  HubReply ask(const std::string& revision, const std::string& name, int attempts) {
    return retry(attempts, [&] { return connection_.head(path_of(revision, name)); });
  }

  std::string download_header(const std::string& name) {
    std::string header;
    const auto store = [&](uint64_t offset, std::string_view bytes) {
      require(offset <= header.size(), "the hub skipped part of a file; try again");
      header.replace(offset, std::string::npos, bytes);
      if (header.size() >= kHeaderBytes) throw HubConnection::Enough();
    };
    const HubReply reply =
        retry(kAttempts, [&] { return connection_.get(path_of(commit_, name), header.size(), store); });
    if (header.size() < kHeaderBytes)
      fail_to_download(name, reply.problem.empty() ? "it arrives cut short" : reply.problem);
    return header;
  }

  void download(const std::string& name, std::optional<uint64_t> size, PartialBlob& partial) {
    if (!size || partial.size() > *size) partial.write(0, "");
    if (partial.size() == size) return;
    partial.require_room_for(size.value_or(0));
    std::optional<Progress> progress;
    if (settings_.show_progress && size >= kLeastBytesWithProgress) {
      progress.emplace(fmt::format("{}/{}", model_, name), *size, partial.size());
    }
    const auto store = [&](uint64_t offset, std::string_view bytes) {
      if (size && offset + bytes.size() > *size) {
        partial.write(0, "");
        fail_to_download(name, "the hub sent more bytes than it announced");
      }
      partial.write(offset, bytes);
      if (progress) progress->update(partial.size());
    };
    // Only attempts that get no further than the ones before count as failures.
    for (uint64_t furthest = partial.size(), failures = 0;;) {
      const HubReply reply = connection_.get(path_of(commit_, name), partial.size(), store);
      if (size ? partial.size() == *size : reply.problem.empty()) return;
      // A whole answer of the wrong size is some other file, such as a proxy's error page.
      if (reply.status == 200) partial.write(0, "");
      failures = partial.size() > furthest ? 0 : failures + 1;
      furthest = std::max(furthest, partial.size());
      if (!reply.problem.empty() && !reply.may_pass) fail_to_download(name, reply.problem);
      if (failures == kAttempts) fail_to_download(name, reply.problem.empty() ? "it arrives cut short" : reply.problem);
      back_off(static_cast<int>(failures));
    }
  }

  [[noreturn]] void fail_to_download(const std::string& name, std::string_view problem) const {
    fail("cannot download {} of {}: {}; run again to resume", name, model_, problem);
  }

  std::string model_;
  std::string revision_;
  HubSettings settings_;
  HubCache cache_;
  HubConnection connection_;
  std::string commit_;
  std::filesystem::path folder_;
  std::string why_offline_;  // empty while the hub is in use
  std::string why_unlisted_;
  std::map<std::string, HubReply> found_;
  std::list<TemporaryFolder> stand_ins_;
};

}  // namespace

bool is_hub_name(std::string_view text) {
  const size_t slash = text.find('/');
  return is_name_part(text.substr(0, slash)) &&
         (slash == std::string_view::npos || is_name_part(text.substr(slash + 1)));
}

std::unique_ptr<ModelFiles> open_hub_files(const std::string& model, const std::string& revision) {
  return std::make_unique<HubFiles>(model, revision);
}

}  // namespace isobit
