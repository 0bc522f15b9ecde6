#include "text/bpe/spelling.h"

#include <fmt/core.h>

#include <array>
#include <charconv>

#include "text/tokenizer_spec.h"
#include "text/unicode.h"

namespace isobit {
namespace {

// A byte that is a visible Latin-1 character is that character. The other 68 take U+0100 and up, in order.
struct Alphabet {
  std::array<std::string, 256> letters;
  std::array<int, 256 + 68> bytes;  // By code point, or -1.

  Alphabet() {
    bytes.fill(-1);
    char32_t next_spare = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      const char32_t code = visible ? byte : next_spare++;
      append_utf8(code, letters[byte]);
      bytes[code] = byte;
    }
  }
};

const Alphabet& alphabet() {
  static const Alphabet instance;
  return instance;
}

}  // namespace

const std::string& byte_level_letter(uint8_t byte) { return alphabet().letters[byte]; }

std::string read_byte_level(std::string_view token) {
  const auto& byte_of = alphabet().bytes;
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const std::string_view letter = first_character(rest);
    const char32_t code = code_point(letter);
    if (code >= byte_of.size() || byte_of[code] < 0) return std::string(token);
    bytes += static_cast<char>(byte_of[code]);
    rest.remove_prefix(letter.size());
  }
  return bytes;
}

std::string byte_fallback_token(uint8_t byte) { return fmt::format("<0x{:02X}>", byte); }

std::string read_sentencepiece(std::string_view token, bool byte_fallback) {
  if (byte_fallback && token.size() == 6 && token.starts_with("<0x") && token.ends_with('>')) {
    uint8_t byte = 0;
    if (std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) return {static_cast<char>(byte)};
  }
  std::string text(token);
  for (size_t at = text.find(kSpaceMark); at != std::string::npos; at = text.find(kSpaceMark, at)) {
    text.replace(at, kSpaceMark.size(), 1, ' ');
  }
  return text;
}

}  // namespace isobit
