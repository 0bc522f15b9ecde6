#include "checkpoint/gguf/file_names.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "base/error.h"

namespace isobit {
namespace {

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

// Beside a model lie vision towers, importance matrices, and the hidden files that macOS adds.
bool holds_a_model(const std::string& name) {
  const std::string file = lower_case(std::filesystem::path(name).filename().native());
  const bool is_imatrix = file.starts_with("imatrix") || file.ends_with(".imatrix.gguf");
  return file.ends_with(".gguf") && !file.starts_with('.') && file.find("mmproj") == std::string::npos && !is_imatrix;
}

// F16 is not in x-BF16.gguf, nor Q4_K in x-Q4_K_M.gguf.
bool has_tag(const std::string& name, std::string_view tag) {
  const std::string text = "/" + lower_case(name) + ".";
  const std::string word = lower_case(tag);
  for (size_t at = text.find(word, 1); at != std::string::npos; at = text.find(word, at + 1)) {
    const char after = text[at + word.size()];
    if (std::isalnum(static_cast<unsigned char>(text[at - 1])) == 0 && (after == '.' || after == '-')) return true;
  }
  return false;
}

std::set<std::string> with_tag(std::set<std::string> names, std::string_view tag) {
  if (names.contains(std::string(tag))) return {std::string(tag)};
  std::erase_if(names, [&](const std::string& name) { return !has_tag(name, tag); });
  // Unsloth publishes its own mix, UD-Q4_K_M, beside the usual one.
  std::set<std::string> usual = names;
  std::erase_if(usual, [&](const std::string& name) { return has_tag(name, fmt::format("UD-{}", tag)); });
  return usual.empty() ? names : usual;
}

}  // namespace

std::optional<std::string> choose_gguf(ModelFiles& files, std::string_view tag) {
  std::set<std::string> models;
  for (const std::string& name : files.list()) {
    if (holds_a_model(name)) models.insert(name_of_part(name, 1).value_or(name));
  }
  if (models.empty() && tag.empty()) return std::nullopt;
  if (models.empty()) files.fail_for_lack_of("GGUF file");
  const std::set<std::string> chosen = tag.empty() ? models : with_tag(models, tag);
  if (chosen.empty()) files.fail_for_lack_of(fmt::format("GGUF file for {:?} among {}", tag, fmt::join(models, ", ")));
  require(chosen.size() == 1,
          "the model has several GGUF files: {}; end its name with a colon and one's quantization or name, as in "
          "MODEL:Q4_K_M",
          fmt::join(chosen, ", "));
  return *chosen.begin();
}

std::optional<std::string> name_of_part(const std::string& name, int part) {
  constexpr std::string_view kEnding = "-#####-of-#####.gguf";
  if (name.size() < kEnding.size()) return std::nullopt;
  const size_t start = name.size() - kEnding.size();
  const auto fits = [](unsigned char wanted, unsigned char letter) {
    return wanted == '#' ? std::isdigit(letter) != 0 : wanted == letter;
  };
  if (!std::ranges::equal(kEnding, name.substr(start), fits)) return std::nullopt;
  return fmt::format("{}-{:05}{}", name.substr(0, start), part, name.substr(start + kEnding.find("-of")));
}

}  // namespace isobit
