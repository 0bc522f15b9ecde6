#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "base/error.h"

namespace isobit {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

bool is_ascii(char byte) { return (byte & 0x80) == 0; }

// The bytes at the front that are, or could begin, one character (table 3-7 of the Unicode standard). utf8proc cannot
// tell a character that is cut short from an invalid one.
struct Sequence {
  size_t found;
  size_t needed;  // 0 if no character begins with this byte.
};

Sequence scan(std::string_view bytes) {
  const uint8_t lead = bytes[0];
  if (lead < 0x80) return {1, 1};
  if (lead < 0xC2 || lead > 0xF4) return {1, 0};
  const size_t needed = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  size_t found = 1;
  for (; found < std::min(needed, bytes.size()); ++found, low = 0x80, high = 0xBF) {
    const uint8_t next = bytes[found];
    if (next < low || next > high) break;
  }
  return {found, needed};
}

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc_map would do this, but it takes quadratic time to order a long run of marks.
void append_normalized(std::string_view text, NormalForm form, std::vector<int32_t>& codes, std::string& normalized) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE |
                                                      (form == NormalForm::kNfkc ? UTF8PROC_COMPAT : 0));
  codes.clear();
  while (!text.empty()) {
    const std::string_view character = first_character(text);
    std::array<int32_t, 18> parts;  // The longest decomposition is that of U+FDFA.
    const auto count = utf8proc_decompose_char(code_point(character), parts.data(), parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(character.size());
  }
  for (auto marks = codes.begin(); marks != codes.end();) {
    marks = std::find_if(marks, codes.end(), combining_class);
    const auto end = std::find_if_not(marks, codes.end(), combining_class);
    if (end - marks > 1) std::ranges::stable_sort(marks, end, {}, combining_class);
    marks = end;
  }
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  for (const int32_t code : codes) append_utf8(code, normalized);
}

}  // namespace

void require_utf8(std::string_view text, std::string_view what) {
  for (size_t at = 0; at < text.size();) {
    const Sequence sequence = scan(text.substr(at));
    if (sequence.found != sequence.needed) fail("{} is not valid UTF-8 (at byte {})", what, at);
    at += sequence.found;
  }
}

size_t append_whole_characters(std::string_view bytes, std::string& text) {
  size_t at = 0;
  while (at < bytes.size()) {
    const Sequence sequence = scan(bytes.substr(at));
    if (sequence.found < sequence.needed && at + sequence.found == bytes.size()) break;
    text += sequence.found == sequence.needed ? bytes.substr(at, sequence.found) : kReplacement;
    at += sequence.found;
  }
  return at;
}

std::string replace_invalid_utf8(std::string_view bytes) {
  std::string text;
  if (append_whole_characters(bytes, text) < bytes.size()) text += kReplacement;
  return text;
}

std::string_view first_character(std::string_view text) {
  size_t length = 1;
  while (length < text.size() && is_continuation(text[length])) ++length;
  return text.substr(0, length);
}

std::string_view last_character(std::string_view text) {
  size_t start = text.empty() ? 0 : text.size() - 1;
  while (start > 0 && is_continuation(text[start])) --start;
  return text.substr(start);
}

char32_t code_point(std::string_view character) {
  int32_t code = 0;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(character.data()), std::ssize(character), &code);
  return code;
}

void append_utf8(char32_t code, std::string& text) {
  std::array<char, 4> bytes;
  text.append(bytes.data(), utf8proc_encode_char(code, reinterpret_cast<uint8_t*>(bytes.data())));
}

bool is_space(char32_t code) {
  if ((code >= '\t' && code <= '\r') || code == 0x85) return true;
  const utf8proc_category_t category = utf8proc_category(code);
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool is_word_character(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  const bool is_joiner = code == 0x200C || code == 0x200D;
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
         is_joiner;
}

// ASCII is normal already, and only its last letter before other text can take a mark.
std::string normalize(std::string_view text, NormalForm form) {
  std::string normalized;
  normalized.reserve(text.size());
  std::vector<int32_t> codes;
  for (auto done = text.begin(); done != text.end();) {
    const auto other = std::find_if_not(done, text.end(), is_ascii);
    const auto start = other == done ? other : other - 1;
    normalized.append(done, start);
    done = std::find_if(other, text.end(), is_ascii);
    append_normalized({start, done}, form, codes, normalized);
  }
  return normalized;
}

}  // namespace isobit
