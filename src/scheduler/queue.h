// The sequences that wait, by priority and then by age. So that none starves, the oldest takes the highest priority of
// all once enough others have overtaken it.
#pragma once

#include <map>
#include <set>

#include "scheduler/sequence.h"

namespace isobit {

class Queue {
 public:
  using Iterator = std::set<Sequence*, ByRank>::const_iterator;
  static constexpr int kMostOvertakes = 16;

  Iterator begin() const { return by_rank_.begin(); }
  Iterator end() const { return by_rank_.end(); }
  int size() const { return static_cast<int>(by_rank_.size()); }
  // The next to have arrived, or null.
  Sequence* after(SequenceId id) const;

  void push(Sequence& sequence);
  void erase(Sequence& sequence);
  // Erases a sequence that is to run.
  void admit(Sequence& sequence);
  void promote_if_starved();

 private:
  std::set<Sequence*, ByRank> by_rank_;
  std::map<SequenceId, Sequence*> by_age_;
  int overtakes_ = 0;
};

}  // namespace isobit
