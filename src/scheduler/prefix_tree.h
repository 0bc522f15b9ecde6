// The prefixes that the cache holds, a page to a node. A node goes by the number of its page.
//
// Keys are compared whole. A hash would be smaller, but a collision would give one user another's text, and a key is
// tiny beside the page that it names.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "scheduler/pool.h"

namespace isobit {

class PrefixTree {
 public:
  // With the parent's path, this decides the bits of a page.
  using Key = std::vector<int32_t>;
  static constexpr int32_t kRoot = -1;

  // The page, or kNoUnit.
  int32_t child(int32_t parent, const Key& key) const;
  void add(int32_t parent, const Key& key, int32_t page);
  // The page must have no child.
  void remove(int32_t page);

  // What else is kept for a page, or kNoUnit: its window page, and a snapshot of the recurrent state at its end.
  int32_t& kept(int32_t page, Store store) { return node(page).kept[store]; }
  int32_t kept(int32_t page, Store store) const { return node(page).kept[store]; }
  int32_t parent(int32_t page) const { return node(page).parent; }

 private:
  using Children = std::map<Key, int32_t>;

  struct Node {
    Children children;
    int32_t parent = kRoot;
    Children::iterator entry;  // among the parent's children
    std::array<int32_t, kStoreCount> kept{};
  };

  Node& node(int32_t page) { return nodes_[page - kRoot]; }
  const Node& node(int32_t page) const { return nodes_[page - kRoot]; }

  std::deque<Node> nodes_{1};
};

}  // namespace isobit
