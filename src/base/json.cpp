#include "base/json.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"

namespace isobit {
namespace {

// Copying and printing a value recurse, and adding a key takes time in proportion to the keys so far. The library's
// callback parser could bound both, but it takes quadratic time on an array of objects.
void check_limits(std::string_view text, std::string_view what) {
  constexpr int64_t kMaxComparisons = int64_t{kMaxJsonKeys} * (kMaxJsonKeys + 1024) / 2;
  std::vector<int> keys;  // of each open value
  int64_t comparisons = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '[' || c == '{') {
      keys.push_back(0);
      require(keys.size() <= kMaxJsonDepth, "{} is nested more than {} levels deep", what, kMaxJsonDepth);
    } else if (c == ':' && !keys.empty()) {
      require(++keys.back() <= kMaxJsonKeys, "{} has an object with more than {} keys", what, kMaxJsonKeys);
      comparisons += keys.back();
      require(comparisons <= kMaxComparisons, "{} has too many objects with thousands of keys", what);
    } else if ((c == ']' || c == '}') && !keys.empty()) {
      keys.pop_back();
    }
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view what) {
  check_limits(text, what);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    fail("{} is not valid JSON: {}", what, error.what());
  }
}

Json read_json(const std::filesystem::path& path) { return parse_json(read_text(path), path.string()); }

}  // namespace isobit
