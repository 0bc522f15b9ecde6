// How a vocabulary writes bytes as text.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace isobit {

// The character that stands for a byte in a byte-level vocabulary.
const std::string& byte_level_letter(uint8_t byte);

// A token with a character from outside that alphabet stands for itself.
std::string read_byte_level(std::string_view token);

// Such as <0x0A>.
std::string byte_fallback_token(uint8_t byte);

std::string read_sentencepiece(std::string_view token, bool byte_fallback);

}  // namespace isobit
