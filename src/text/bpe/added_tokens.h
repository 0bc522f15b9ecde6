// Finds added tokens in text: the leftmost, and of those the longest.
#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/bpe/text_pipeline.h"
#include "text/tokenizer_spec.h"

namespace isobit {

class AddedTokens {
 public:
  // `text` is the token as it will appear: its content, normalized if it is to be.
  void add(std::string_view text, const AddedToken& token);

  // Appends the tokens' ids, and in between hands the other text to `rest`.
  void split(Piece piece, std::vector<int32_t>& ids, const PieceSink& rest) const;

 private:
  struct Found {
    const AddedToken* token = nullptr;
    size_t length = 0;
  };

  Found longest_prefix(std::string_view text) const;

  // A trie whose root is node 0. An edge's key is its node and byte.
  std::unordered_map<uint64_t, uint32_t> edges_;
  std::unordered_map<uint32_t, AddedToken> token_at_node_;
  std::bitset<256> first_bytes_;
};

}  // namespace isobit
