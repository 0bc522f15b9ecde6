// Byte-pair encoding, byte-level or SentencePiece-style, that gives the ids of transformers' AutoTokenizer. It keeps no
// offsets and neither pads nor truncates.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace isobit {

struct TokenizerSpec;

class Tokenizer {
 public:
  // Reads a GGUF file, or a folder's tokenizer.json and tokenizer_config.json. Null if there is no tokenizer.
  static std::unique_ptr<Tokenizer> load(const std::filesystem::path& source);

  explicit Tokenizer(const TokenizerSpec& spec);
  ~Tokenizer();

  // Thread-safe. Invalid UTF-8 is an Error.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens) const;

  // Valid UTF-8, with special tokens kept.
  std::string decode(std::span<const int32_t> ids) const;

  // May be part of a character. Empty for an id that has no token, such as a spare row of the embedding.
  std::string_view token_bytes(int32_t id) const;

  bool is_special(int32_t id) const;
  int size() const { return static_cast<int>(tokens_.size()); }
  std::optional<int32_t> eos_id() const { return eos_id_; }

 private:
  class Encoder;

  struct Token {
    std::string bytes;
    bool special = false;
  };

  std::unique_ptr<const Encoder> encoder_;
  std::vector<Token> tokens_;
  std::optional<int32_t> eos_id_;
  bool strips_leading_space_;
};

}  // namespace isobit
