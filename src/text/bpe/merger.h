// The merges of byte-pair encoding: one word in, its ids out, in O(n log n).
#pragma once

#include <array>
#include <bitset>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer_spec.h"

namespace isobit {

class Merger {
 public:
  struct Merge {
    int32_t rank;
    int32_t id;  // Of the result.
  };

  // One thread's buffers, kept from word to word.
  struct Scratch {
    struct Link {
      int32_t previous;
      int32_t next;
      Merge merge;  // With the next symbol.
    };

    std::string spelling;
    std::vector<int32_t> symbols;
    std::vector<Link> links;
    std::vector<uint64_t> queue;  // A heap of rank and position.
  };

  explicit Merger(const TokenizerSpec& spec);

  void encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const;

 private:
  static constexpr int32_t kNone = -1;

  struct Edges {
    uint8_t first;
    uint8_t last;
  };

  int32_t find(std::string_view token) const;
  int32_t find_whole(std::string_view word, std::string& spelling) const;
  void spell(std::string_view word, std::vector<int32_t>& symbols) const;
  bool may_join(int32_t left, int32_t right) const { return seams_[edges_[left].last][edges_[right].first]; }
  void merge(std::span<int32_t> symbols, Scratch& scratch, std::vector<int32_t>& ids) const;

  bool byte_level_;
  bool ignore_merges_;
  bool fuse_unknown_;
  int32_t unknown_id_;
  std::array<int32_t, 256> byte_ids_;

  std::vector<char> spellings_;  // What the keys of ids_ point into.
  boost::unordered_flat_map<std::string_view, int32_t> ids_;
  boost::unordered_flat_map<uint64_t, Merge> merges_;  // By a pair of ids.

  // The pairs of bytes that some merge brings together. SentencePiece hands over a whole text as one word, and it is
  // much faster to merge it in the short runs between the other pairs.
  std::array<std::bitset<256>, 256> seams_;
  std::vector<Edges> edges_;  // By id.
};

}  // namespace isobit
