// Decides which tokens each step computes. It sees integers only: no tensor, clock or thread.
//
// It does not wait for results. A sequence whose last token is planned is taken to be one longer, so the next step
// can be planned while this one runs, but no further ahead than that.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "scheduler/cache.h"
#include "scheduler/queue.h"

namespace isobit {

class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits) : limits_(limits), cache_(limits) {}

  void add(const SequenceSpec& spec);
  // Tells of a sampled token that does not end its sequence. One that does is never told, so it is never cached.
  void append(SequenceId id, int32_t token) { sequences_.at(id).output.push_back(token); }
  void remove(SequenceId id);
  // Each plan must be carried out. It has no work if every sequence is waiting to be removed.
  Plan plan();

  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return queue_.size(); }
  double cache_usage() const { return cache_.usage(); }
  int64_t preemptions() const { return preemptions_; }
  void audit() const { cache_.audit(running_); }

 private:
  // A step's prompts and recomputations, while they are being chosen.
  struct Draft {
    std::vector<Work>& work;
    int budget;
    int free_seats;
    Queue::Iterator next;
    std::vector<Sequence*> prefilling;
  };

  void retire(Sequence& sequence, bool will_return = false);
  bool make_room();
  void plan_prompts(std::vector<Work>& work, bool may_admit);
  void admit_more(Draft& draft, int64_t worst_priority);
  void serve(Draft& draft, Sequence& sequence);
  void fork_choices(Plan& plan, int source_work);
  void seat(Sequence& sequence);
  int spare_pages() const;

  SchedulerLimits limits_;
  Cache cache_;
  std::unordered_map<SequenceId, Sequence> sequences_;
  Queue queue_;
  std::vector<Sequence*> running_;  // in the order of admission
  int64_t steps_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace isobit
