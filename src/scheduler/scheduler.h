// Decides which tokens each step computes, and owns the pages and slots. It sees integers only: no token, tensor,
// clock or thread.
//
// It does not wait for results. A sequence whose last token is planned is taken to be one longer, so the next step
// can be planned while this one runs, but no further ahead than that.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

namespace isobit {

using SequenceId = int64_t;

struct SchedulerLimits {
  int step_tokens;
  int slots;  // sequences that run at once; at most step_tokens
  int pages;  // enough for the longest sequence
  int page_tokens;
  int chunk_tokens;  // a prompt is cut only at multiples of this position

  // A chunk goes ahead even when the budget has no room for it, or its prompt would never move.
  int max_rows() const { return step_tokens > slots + chunk_tokens ? step_tokens : slots + chunk_tokens; }
};

// Consecutive tokens of one sequence: all from its prompt, or all generated.
struct Work {
  SequenceId id;
  int position;
  int rows;
  int slot;
  std::span<const int32_t> pages;  // valid until the scheduler is next changed
  bool generated;
  bool reaches_end;  // the last row is the sequence's newest token, and so predicts the next
};

class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits);

  void add(SequenceId id, int prompt_tokens, int max_new_tokens);
  void remove(SequenceId id);
  // Generated work comes first. Empty if every sequence is waiting to be removed.
  std::vector<Work> plan();

  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  int free_pages() const { return static_cast<int>(free_pages_.size()); }
  int64_t preemptions() const { return preemptions_; }

 private:
  struct Sequence {
    SequenceId id;
    int prompt_tokens;
    int most_tokens;  // that are ever computed: the last one generated is not
    int length;
    int computed = 0;
    int slot = 0;
    std::vector<int32_t> pages;

    bool is_decoding() const { return computed >= prompt_tokens && computed + 1 == length; }
  };

  bool reserve_pages(Sequence& sequence);
  void release(Sequence& sequence);
  bool make_room();
  bool admit();
  int rows_within(const Sequence& sequence, int budget) const;
  static Work advance(Sequence& sequence, int rows);

  SchedulerLimits limits_;
  std::deque<Sequence> waiting_;
  std::deque<Sequence> running_;  // oldest first
  // Stacks, so that memory already touched is used again first.
  std::vector<int32_t> free_pages_;
  std::vector<int32_t> free_slots_;
  int64_t preemptions_ = 0;
};

}  // namespace isobit
