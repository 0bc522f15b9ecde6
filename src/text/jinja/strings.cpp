#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "text/jinja/limits.h"
#include "text/unicode.h"

namespace isobit::jinja {
namespace {

constexpr size_t kAbsent = std::string_view::npos;

bool is_not_space(char32_t code) { return !is_python_space(code); }

bool is_line_break(char32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 || code == 0x2028 ||
         code == 0x2029;
}

template <typename Change>
std::string change_characters(std::string_view text, Change change) {
  std::string changed;
  for (; !text.empty(); text.remove_prefix(first_character(text).size())) {
    append_utf8(change(code_point(first_character(text))), changed);
  }
  return changed;
}

}  // namespace

bool is_python_space(char32_t code) { return is_space(code) || (code >= 0x1C && code <= 0x1F); }

std::string_view strip(std::string_view text) { return trim_end(trim_start(text, is_python_space), is_python_space); }

int64_t count_characters(std::string_view text) {
  return std::ssize(text) - std::ranges::count_if(text, is_continuation);
}

size_t byte_offset(std::string_view text, int64_t index) {
  size_t at = 0;
  for (; index > 0 && at < text.size(); --index) at += first_character(text.substr(at)).size();
  return at;
}

size_t find(std::string_view text, std::string_view part, size_t from) {
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found ? static_cast<const char*>(found) - text.data() : kAbsent;
}

std::string replace(std::string_view text, std::string_view from, std::string_view to, int64_t limit) {
  std::string replaced;
  for (; limit != 0; limit -= limit > 0) {
    const size_t at = from.empty() ? 0 : find(text, from);
    if (at == kAbsent) break;
    replaced.append(text, 0, at).append(to);
    check_text_size(replaced.size());
    if (text.empty()) break;
    if (from.empty()) replaced += first_character(text);
    text.remove_prefix(from.empty() ? first_character(text).size() : at + from.size());
  }
  replaced += text;
  return replaced;
}

std::vector<std::string_view> split(std::string_view text, std::string_view separator, int64_t limit) {
  std::vector<std::string_view> parts;
  for (;; limit -= limit > 0) {
    if (separator.empty()) text = trim_start(text, is_python_space);
    const size_t at = separator.empty() ? text.size() - trim_start(text, is_not_space).size() : find(text, separator);
    if (limit == 0 || at >= text.size()) break;
    parts.push_back(text.substr(0, at));
    text.remove_prefix(at + separator.size());
  }
  if (!separator.empty() || !text.empty()) parts.push_back(text);
  return parts;
}

std::vector<std::string_view> split_from_end(std::string_view text, std::string_view separator, int64_t limit) {
  std::vector<std::string_view> parts;
  for (;; limit -= limit > 0) {
    if (separator.empty()) text = trim_end(text, is_python_space);
    const size_t at = separator.empty() ? trim_end(text, is_not_space).size() : text.rfind(separator);
    if (limit == 0 || at == kAbsent || (separator.empty() && at == 0)) break;
    parts.push_back(text.substr(at + separator.size()));
    text = text.substr(0, at);
  }
  if (!separator.empty() || !text.empty()) parts.push_back(text);
  std::ranges::reverse(parts);
  return parts;
}

std::vector<std::string_view> split_lines(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    const std::string_view rest = trim_start(text, [](char32_t code) { return !is_line_break(code); });
    lines.push_back(text.substr(0, text.size() - rest.size()));
    text = rest.substr(rest.starts_with("\r\n") ? 2 : first_character(rest).size());
  }
  return lines;
}

std::string upper(std::string_view text) { return change_characters(replace(text, "ß", "SS"), utf8proc_toupper); }

std::string lower(std::string_view text) { return change_characters(text, utf8proc_tolower); }

std::string capitalize(std::string_view text) {
  return title(text, [](char32_t) { return false; });
}

std::string title(std::string_view text, bool (*separates)(char32_t)) {
  return change_characters(text, [separates, starts_word = true](char32_t code) mutable {
    const char32_t changed = starts_word ? utf8proc_totitle(code) : utf8proc_tolower(code);
    starts_word = separates(code);
    return changed;
  });
}

bool is_uncased(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_LT;
}

}  // namespace isobit::jinja
