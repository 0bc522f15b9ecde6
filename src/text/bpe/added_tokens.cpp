#include "text/bpe/added_tokens.h"

#include <algorithm>

#include "text/unicode.h"

namespace isobit {
namespace {

uint64_t edge(uint64_t node, uint8_t byte) { return node << 8 | byte; }

bool touches_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_word_character(code_point(last_character(before)))) ||
         (!after.empty() && is_word_character(code_point(first_character(after))));
}

}  // namespace

void AddedTokens::add(std::string_view text, const AddedToken& token) {
  if (text.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(text[0]));
  uint32_t node = 0;
  for (const char byte : text) node = edges_.try_emplace(edge(node, byte), edges_.size() + 1).first->second;
  token_at_node_[node] = token;
}

AddedTokens::Found AddedTokens::longest_prefix(std::string_view text) const {
  Found found;
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return found;
  uint32_t node = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto next = edges_.find(edge(node, text[i]));
    if (next == edges_.end()) break;
    node = next->second;
    if (const auto token = token_at_node_.find(node); token != token_at_node_.end()) found = {&token->second, i + 1};
  }
  return found;
}

void AddedTokens::split(Piece piece, std::vector<int32_t>& ids, const PieceSink& rest) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const auto [token, length] = longest_prefix(text.substr(at));
    const size_t begin = at;
    at += token ? length : 1;
    if (!token || (token->single_word && touches_word(text.substr(0, begin), text.substr(at)))) continue;

    Piece before = piece.part(done, std::max(done, begin));
    if (token->lstrip) before.text = trim_end(before.text, is_space);
    if (!before.text.empty()) rest(before);
    ids.push_back(token->id);
    done = token->rstrip ? text.size() - trim_start(text.substr(std::max(at, done)), is_space).size() : at;
  }
  if (done < text.size()) rest(piece.part(done, text.size()));
}

}  // namespace isobit
