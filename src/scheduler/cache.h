// Hands out pages and slots, and keeps what sequences have computed for as long as nothing else needs the room.
//
// A page is shared only once it is full, and is never written again. Whoever holds a page holds all before it and lets
// them go last to first, so the idle page that is evicted is always a leaf of the tree.
#pragma once

#include <array>
#include <span>
#include <utility>
#include <vector>

#include "scheduler/prefix_tree.h"
#include "scheduler/sequence.h"

namespace isobit {

struct Match {
  std::vector<int32_t> pages;  // the cached pages that the sequence begins with
  int position = 0;            // the furthest among them that has the window and the snapshot to go on from
  int limit = 0;               // the furthest that the sequence may skip
};

class Cache {
 public:
  explicit Cache(const SchedulerLimits& limits);

  Match find(const Sequence& sequence);
  // Gives the sequence a slot, the match and what `reserve` would, if that leaves `spare` pages; or else nothing.
  bool start(Sequence& sequence, const Match& match, int spare);
  // Likewise, but it goes on from where `source` will be after its work, at the price of copying one page and a slot.
  bool fork(Sequence& sequence, const Sequence& source, int spare);
  // Pages for all of the sequence's length, and the window pages that it needs to move at all.
  bool reserve(Sequence& sequence, int spare = 0);
  // Window pages for the positions up to `end`, or as far as there are any. Returns how far that is.
  int extend_window(Sequence& sequence, int end);

  // Enters what earlier steps computed into the tree, and lets go of what has left the window. A page of generated
  // tokens goes in only if it could serve a prompt, or if the sequence `will_return`.
  void record(Sequence& sequence, bool will_return = false);
  void release(Sequence& sequence);

  std::vector<Copy> take_copies() { return std::exchange(copies_, {}); }
  // The share that sequences hold of the fuller pool of pages.
  double usage() const;
  // Throws if the holders, the pools and the tree disagree.
  void audit(std::span<Sequence* const> running) const;

 private:
  const PrefixTree::Key& key_of(const Sequence& sequence, int page);
  int32_t take(Store store);
  void hold_tables(const Sequence& sequence);
  void release_tables(Sequence& sequence);
  void enter_page(Sequence& sequence);
  void keep(Store store, int32_t unit, int32_t page);
  void swap_for(Store store, int32_t& held, int32_t cached);
  void take_snapshot(const Sequence& sequence);
  void slide_window(Sequence& sequence);

  SchedulerLimits limits_;
  std::array<Pool, kStoreCount> pools_;
  PrefixTree tree_;
  std::vector<Copy> copies_;
  PrefixTree::Key key_;
};

}  // namespace isobit
