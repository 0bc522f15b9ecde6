#include "scheduler/prefix_tree.h"

namespace isobit {

int32_t PrefixTree::child(int32_t parent, const Key& key) const {
  const Children& children = node(parent).children;
  const auto found = children.find(key);
  return found == children.end() ? kNoUnit : found->second;
}

void PrefixTree::add(int32_t parent, const Key& key, int32_t page) {
  while (page - kRoot >= std::ssize(nodes_)) nodes_.emplace_back();
  node(page) = {
      .parent = parent, .entry = node(parent).children.emplace(key, page).first, .kept = {page, kNoUnit, kNoUnit}};
}

void PrefixTree::remove(int32_t page) { node(parent(page)).children.erase(node(page).entry); }

}  // namespace isobit
