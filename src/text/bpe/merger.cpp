#include "text/bpe/merger.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "text/bpe/spelling.h"
#include "text/unicode.h"

namespace isobit {
namespace {

uint64_t pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

}  // namespace

Merger::Merger(const TokenizerSpec& spec)
    : byte_level_(spec.byte_level),
      ignore_merges_(spec.ignore_merges),
      fuse_unknown_(spec.fuse_unknown),
      unknown_id_(spec.unknown_id.value_or(kNone)),
      edges_(spec.vocabulary.size()) {
  require(unknown_id_ >= kNone && unknown_id_ < std::ssize(edges_), "the unknown token is not in the vocabulary");
  for (const std::string& token : spec.vocabulary) spellings_.insert(spellings_.end(), token.begin(), token.end());
  ids_.reserve(spec.vocabulary.size());
  const char* spelling = spellings_.data();
  for (size_t id = 0; id < spec.vocabulary.size(); ++id) {
    const std::string_view token(spelling, spec.vocabulary[id].size());
    if (token.empty()) continue;
    ids_[token] = id;
    edges_[id] = {static_cast<uint8_t>(token.front()), static_cast<uint8_t>(token.back())};
    spelling += token.size();
  }

  for (int byte = 0; byte < 256; ++byte) {
    const int32_t fallback = spec.byte_fallback ? find(byte_fallback_token(byte)) : kNone;
    byte_ids_[byte] = byte_level_ ? find(byte_level_letter(byte)) : fallback;
  }

  merges_.reserve(spec.merges.size());
  std::string joined;
  for (int32_t i = 0; i < std::ssize(spec.merges); ++i) {
    const auto& [left, right] = spec.merges[i];
    const int32_t left_id = find(left);
    const int32_t right_id = find(right);
    const int32_t merged_id = find(joined.assign(left).append(right));
    require(left_id != kNone && right_id != kNone && merged_id != kNone,
            "the merge of {:?} and {:?} needs a token that is not in the vocabulary", left, right);
    merges_[pack(left_id, right_id)] = {.rank = spec.merge_ranks.empty() ? i : spec.merge_ranks[i], .id = merged_id};
    seams_[static_cast<uint8_t>(left.back())].set(static_cast<uint8_t>(right.front()));
  }
}

int32_t Merger::find(std::string_view token) const {
  const auto found = ids_.find(token);
  return found == ids_.end() ? kNone : found->second;
}

int32_t Merger::find_whole(std::string_view word, std::string& spelling) const {
  if (!byte_level_) return find(word);
  spelling.clear();
  for (const char byte : word) spelling += byte_level_letter(byte);
  return find(spelling);
}

// The word before any merge: one symbol for each byte or character.
void Merger::spell(std::string_view word, std::vector<int32_t>& symbols) const {
  symbols.clear();
  bool after_unknown = false;
  while (!word.empty()) {
    const std::string_view unit = byte_level_ ? word.substr(0, 1) : first_character(word);
    word.remove_prefix(unit.size());
    bool known = true;
    if (const int32_t id = byte_level_ ? kNone : find(unit); id != kNone) {
      symbols.push_back(id);
    } else if (std::ranges::all_of(unit, [&](uint8_t byte) { return byte_ids_[byte] != kNone; })) {
      for (const uint8_t byte : unit) symbols.push_back(byte_ids_[byte]);
    } else {
      known = false;
      if (unknown_id_ != kNone && !(fuse_unknown_ && after_unknown)) symbols.push_back(unknown_id_);
    }
    after_unknown = !known;
  }
}

void Merger::encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const {
  if (const int32_t id = ignore_merges_ ? find_whole(word, scratch.spelling) : kNone; id != kNone) {
    ids.push_back(id);
    return;
  }
  spell(word, scratch.symbols);
  const std::span<int32_t> symbols = scratch.symbols;
  for (size_t begin = 0, end = 1; end <= symbols.size(); ++end) {
    if (end < symbols.size() && may_join(symbols[end - 1], symbols[end])) continue;
    merge(symbols.subspan(begin, end - begin), scratch, ids);
    begin = end;
  }
}

// Always takes the merge of lowest rank, and of those the leftmost. Entries that a merge outdates stay in the queue.
void Merger::merge(std::span<int32_t> symbols, Scratch& scratch, std::vector<int32_t>& ids) const {
  const auto count = static_cast<int32_t>(symbols.size());
  auto& links = scratch.links;
  auto& queue = scratch.queue;
  const auto offer = [&](int32_t at) {
    Scratch::Link& link = links[at];
    const auto found = link.next < count ? merges_.find(pack(symbols[at], symbols[link.next])) : merges_.end();
    link.merge = found == merges_.end() ? Merge{.rank = kNone} : found->second;
    if (link.merge.rank == kNone) return;
    queue.push_back(pack(link.merge.rank, at));
    std::ranges::push_heap(queue, std::greater());
  };

  links.resize(count);
  for (int32_t at = 0; at < count; ++at) {
    links[at] = {.previous = at - 1, .next = at + 1};
    offer(at);
  }
  while (!queue.empty()) {
    std::ranges::pop_heap(queue, std::greater());
    const auto rank = static_cast<int32_t>(queue.back() >> 32);
    const auto at = static_cast<int32_t>(queue.back());
    queue.pop_back();
    Scratch::Link& link = links[at];
    if (link.merge.rank != rank) continue;
    symbols[at] = link.merge.id;
    links[link.next].merge.rank = kNone;
    link.next = links[link.next].next;
    if (link.next < count) links[link.next].previous = at;
    if (link.previous >= 0) offer(link.previous);
    offer(at);
  }
  for (int32_t at = 0; at < count; at = links[at].next) ids.push_back(symbols[at]);
}

}  // namespace isobit
