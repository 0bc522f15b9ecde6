#include "scheduler/scheduler.h"

#include <algorithm>
#include <numeric>

#include "base/sizes.h"

namespace isobit {

Scheduler::Scheduler(const SchedulerLimits& limits)
    : limits_(limits), free_pages_(limits.pages), free_slots_(limits.slots) {
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(SequenceId id, int prompt_tokens, int max_new_tokens) {
  waiting_.push_back({.id = id,
                      .prompt_tokens = prompt_tokens,
                      .most_tokens = prompt_tokens + std::max(max_new_tokens - 1, 0),
                      .length = prompt_tokens});
}

void Scheduler::remove(SequenceId id) {
  if (const auto found = std::ranges::find(running_, id, &Sequence::id); found != running_.end()) {
    release(*found);
    running_.erase(found);
  } else if (const auto queued = std::ranges::find(waiting_, id, &Sequence::id); queued != waiting_.end()) {
    waiting_.erase(queued);
  }
}

std::vector<Work> Scheduler::plan() {
  const bool preempted = make_room();

  // Streams go first, so that a long prompt never stalls them.
  const int streams = static_cast<int>(std::ranges::count_if(running_, &Sequence::is_decoding));
  int budget = std::max(limits_.step_tokens - streams, limits_.chunk_tokens);
  std::vector<Work> plan;
  for (size_t i = 0; i < running_.size() || (!preempted && budget > 0 && admit()); ++i) {
    Sequence& sequence = running_[i];
    if (sequence.is_decoding()) {
      plan.push_back(advance(sequence, 1));
    } else if (const int rows = rows_within(sequence, budget); rows > 0) {
      plan.push_back(advance(sequence, rows));
      budget -= rows;
    } else if (sequence.computed < sequence.length) {
      budget = 0;  // No later prompt may overtake this one.
    }
  }
  std::ranges::stable_partition(plan, &Work::generated);
  return plan;
}

// Gives each running sequence pages for its newest token, at the cost of the youngest. Those are recomputed later.
bool Scheduler::make_room() {
  const int64_t before = preemptions_;
  for (size_t i = 0; i < running_.size();) {
    if (reserve_pages(running_[i])) {
      ++i;
      continue;
    }
    Sequence& youngest = running_.back();
    release(youngest);
    youngest.computed = 0;
    waiting_.push_front(std::move(youngest));
    running_.pop_back();
    ++preemptions_;
  }
  return preemptions_ > before;
}

bool Scheduler::admit() {
  if (waiting_.empty() || free_slots_.empty() || !reserve_pages(waiting_.front())) return false;
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  running_.back().slot = free_slots_.back();
  free_slots_.pop_back();
  return true;
}

bool Scheduler::reserve_pages(Sequence& sequence) {
  const int missing = ceil_div(sequence.length, limits_.page_tokens) - static_cast<int>(sequence.pages.size());
  if (missing > free_pages()) return false;
  sequence.pages.insert(sequence.pages.end(), free_pages_.rbegin(), free_pages_.rbegin() + missing);
  free_pages_.resize(free_pages_.size() - missing);
  return true;
}

void Scheduler::release(Sequence& sequence) {
  free_pages_.insert(free_pages_.end(), sequence.pages.rbegin(), sequence.pages.rend());
  sequence.pages.clear();
  free_slots_.push_back(sequence.slot);
}

int Scheduler::rows_within(const Sequence& sequence, int budget) const {
  if (sequence.computed >= sequence.prompt_tokens) return std::min(sequence.length - sequence.computed, budget);
  const int left = sequence.prompt_tokens - sequence.computed;
  return left <= budget ? left : budget - budget % limits_.chunk_tokens;
}

Work Scheduler::advance(Sequence& sequence, int rows) {
  const Work work{.id = sequence.id,
                  .position = sequence.computed,
                  .rows = rows,
                  .slot = sequence.slot,
                  .pages = sequence.pages,
                  .generated = sequence.computed >= sequence.prompt_tokens,
                  .reaches_end = sequence.computed + rows == sequence.length};
  sequence.computed += rows;
  if (work.reaches_end && sequence.length < sequence.most_tokens) ++sequence.length;
  return work;
}

}  // namespace isobit
