// UTF-8 text, on utf8proc.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace isobit {

// The Error names `what` the text is.
void require_utf8(std::string_view text, std::string_view what);

// Appends `bytes` with U+FFFD for each invalid sequence, but for an end that more bytes could make a character.
// Returns how many bytes it took.
size_t append_whole_characters(std::string_view bytes, std::string& text);
std::string replace_invalid_utf8(std::string_view bytes);

inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

// Empty if the text is.
std::string_view first_character(std::string_view text);
std::string_view last_character(std::string_view text);

char32_t code_point(std::string_view character);
void append_utf8(char32_t code, std::string& text);

// Unicode's White_Space.
bool is_space(char32_t code);
// A letter, mark, decimal digit or connector, as \w matches.
bool is_word_character(char32_t code);

template <typename Predicate>
std::string_view trim_start(std::string_view text, const Predicate& drops) {
  while (!text.empty() && drops(code_point(first_character(text)))) text.remove_prefix(first_character(text).size());
  return text;
}

template <typename Predicate>
std::string_view trim_end(std::string_view text, const Predicate& drops) {
  while (!text.empty() && drops(code_point(last_character(text)))) text.remove_suffix(last_character(text).size());
  return text;
}

enum class NormalForm { kNfc, kNfkc };

// Takes valid UTF-8.
std::string normalize(std::string_view text, NormalForm form);

}  // namespace isobit
