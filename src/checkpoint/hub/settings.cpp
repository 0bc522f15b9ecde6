#include "checkpoint/hub/settings.h"

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>

#include "base/error.h"
#include "base/files.h"

namespace isobit {
namespace {

namespace fs = std::filesystem;

using Names = std::initializer_list<const char*>;

std::string trimmed(const std::string& text) {
  constexpr const char* kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(kSpace) + 1 - first);
}

std::string first_set(Names names, const std::string& fallback = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

bool is_on(Names names) {
  const std::string value = first_set(names);
  return std::ranges::any_of(std::array{"1", "on", "yes", "true"},
                             [&](const char* word) { return strcasecmp(value.c_str(), word) == 0; });
}

// Container files and service units set variables without a shell, so "~" arrives as it was typed.
fs::path path_from(Names names, const fs::path& fallback) {
  const std::string path = first_set(names, fallback);
  return path.starts_with("~/") ? fs::path(first_set({"HOME"}, ".") + path.substr(1)) : fs::path(path);
}

int timeout_from(const char* name) {
  constexpr int64_t kDefault = 10;
  constexpr int64_t kDay = 86'400;
  const std::string text = first_set({name});
  int64_t seconds = 0;
  std::from_chars(text.data(), text.data() + text.size(), seconds);
  return static_cast<int>(seconds > 0 ? std::min(seconds, kDay) : kDefault);
}

std::string find_token(const fs::path& home) {
  if (is_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return "";
  std::string token = trimmed(first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}));
  if (token.empty()) token = read_line_if_present(path_from({"HF_TOKEN_PATH"}, home / "token"));
  require(std::ranges::all_of(token, [](unsigned char letter) { return std::isgraph(letter) != 0; }),
          "the Hugging Face token holds a space or a stray character; set HF_TOKEN to the token alone");
  return token;
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const fs::path home = path_from({"HF_HOME"}, path_from({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  std::string endpoint = first_set({"HF_ENDPOINT"}, "https://huggingface.co");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  return {.endpoint = endpoint,
          .token = find_token(home),
          .ca_bundle = first_set({"CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"}),
          .cache = path_from({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
          .offline = is_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
          .show_progress = !is_on({"HF_HUB_DISABLE_PROGRESS_BARS"}),
          .metadata_timeout = timeout_from("HF_HUB_ETAG_TIMEOUT"),
          .download_timeout = timeout_from("HF_HUB_DOWNLOAD_TIMEOUT")};
}

std::string read_line_if_present(const fs::path& path) {
  return access(path.c_str(), R_OK) == 0 ? trimmed(read_text(path)) : "";
}

}  // namespace isobit
