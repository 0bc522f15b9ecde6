#include "scheduler/queue.h"

#include <climits>

namespace isobit {

Sequence* Queue::after(SequenceId id) const {
  const auto found = by_age_.upper_bound(id);
  return found == by_age_.end() ? nullptr : found->second;
}

void Queue::push(Sequence& sequence) {
  by_rank_.insert(&sequence);
  by_age_.emplace(sequence.id, &sequence);
}

void Queue::erase(Sequence& sequence) {
  by_rank_.erase(&sequence);
  by_age_.erase(sequence.id);
}

void Queue::admit(Sequence& sequence) {
  const Sequence& oldest = *by_age_.begin()->second;
  if (&sequence == &oldest) overtakes_ = 0;
  if (sequence.priority < oldest.priority) ++overtakes_;
  erase(sequence);
}

void Queue::promote_if_starved() {
  if (overtakes_ < kMostOvertakes || by_age_.empty()) return;
  overtakes_ = 0;
  Sequence& oldest = *by_age_.begin()->second;
  erase(oldest);
  oldest.priority = INT_MIN;
  push(oldest);
}

}  // namespace isobit
