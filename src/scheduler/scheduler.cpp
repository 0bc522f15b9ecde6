#include "scheduler/scheduler.h"

#include <algorithm>

#include "scheduler/sharing.h"

namespace isobit {
namespace {

// One step in so many serves prompts in the order of their admission, so that urgent ones cannot halt the others.
constexpr int kFairStepPeriod = 4;

Work advance(Sequence& sequence, int rows) {
  const Work work{.id = sequence.id,
                  .position = sequence.computed,
                  .rows = rows,
                  .slot = sequence.slot,
                  .pages = sequence.pages,
                  .window_pages = sequence.window_pages,
                  .generated = sequence.computed >= sequence.prompt_tokens(),
                  .reaches_end = sequence.computed + rows == sequence.length};
  sequence.computed += rows;
  sequence.reached = std::max(sequence.reached, sequence.computed);
  if (work.reaches_end && sequence.length < sequence.most_tokens()) ++sequence.length;
  return work;
}

}  // namespace

void Scheduler::add(const SequenceSpec& spec) {
  Sequence& sequence = sequences_.emplace(spec.id, Sequence{spec}).first->second;
  sequence.length = sequence.prompt_tokens();
  queue_.push(sequence);
}

void Scheduler::remove(SequenceId id) {
  Sequence& sequence = sequences_.at(id);
  if (sequence.stage == Sequence::Stage::kRunning) retire(sequence);
  if (sequence.stage == Sequence::Stage::kWaiting) queue_.erase(sequence);
  sequences_.erase(id);
}

Plan Scheduler::plan() {
  ++steps_;
  for (Sequence* sequence : running_) cache_.record(*sequence);
  // A sequence whose last row has been planned needs its seat no longer, though its last token is still to come.
  for (Sequence* sequence : std::vector(running_)) {
    if (sequence->computed == sequence->length) retire(*sequence);
  }
  const bool preempted = make_room();
  queue_.promote_if_starved();

  // Streams go first, so that a long prompt never stalls them.
  Plan plan;
  for (Sequence* sequence : running_) {
    if (sequence->is_decoding()) plan.work.push_back(advance(*sequence, 1));
  }
  plan_prompts(plan.work, !preempted);
  if (plan.work.empty()) return plan;
  const auto prompts = std::ranges::stable_partition(plan.work, &Work::generated);

  // The copies that forks ask for belong after this step, and so go out with the next.
  plan.copies = cache_.take_copies();
  for (auto work = prompts.begin(); work != prompts.end(); ++work) {
    if (work->reaches_end) fork_choices(plan, static_cast<int>(work - plan.work.begin()));
  }
  return plan;
}

void Scheduler::retire(Sequence& sequence, bool will_return) {
  cache_.record(sequence, will_return);
  cache_.release(sequence);
  std::erase(running_, &sequence);
  sequence.stage = will_return ? Sequence::Stage::kWaiting : Sequence::Stage::kComputed;
  if (will_return) queue_.push(sequence);
}

// Gives each running sequence pages for its newest token, at the cost of the lowest in rank. What those had computed
// stays in the cache while there is room, and the rest is recomputed. Returns whether any was preempted.
bool Scheduler::make_room() {
  const int64_t before = preemptions_;
  for (Sequence* sequence : std::vector(running_)) {
    while (sequence->stage == Sequence::Stage::kRunning && !cache_.reserve(*sequence)) {
      retire(*std::ranges::max(running_, ByRank()), /*will_return=*/true);
      ++preemptions_;
    }
  }
  return preemptions_ > before;
}

void Scheduler::plan_prompts(std::vector<Work>& work, bool may_admit) {
  Draft draft{.work = work,
              .budget = std::max(limits_.step_tokens - static_cast<int>(work.size()), limits_.chunk_tokens()),
              .free_seats = may_admit ? limits_.seats - running() : 0,
              .next = queue_.begin()};
  std::vector<Sequence*> unfinished;
  auto stream = work.begin();
  for (Sequence* sequence : running_) {
    if (stream != work.end() && stream->id == sequence->id) {
      ++stream;
      continue;
    }
    unfinished.push_back(sequence);
    if (sequence->computed < sequence->prompt_tokens()) draft.prefilling.push_back(sequence);
  }

  const bool by_rank = steps_ % kFairStepPeriod != 0;
  if (by_rank) std::ranges::sort(unfinished, ByRank());
  for (Sequence* sequence : unfinished) {
    if (by_rank) admit_more(draft, int64_t{sequence->priority} - 1);
    serve(draft, *sequence);
  }
  admit_more(draft, INT_MAX);
}

void Scheduler::admit_more(Draft& draft, int64_t worst_priority) {
  // One that waits for another's prefix keeps its claim on a seat, which also bounds this search.
  for (; draft.budget > 0 && draft.free_seats > 0; --draft.free_seats) {
    if (draft.next == queue_.end() || (*draft.next)->priority > worst_priority) return;
    Sequence& sequence = **draft.next++;
    const Match match = cache_.find(sequence);
    Outlook outlook = outlook_for(sequence, match, draft.prefilling, limits_);
    if (outlook.should_wait) continue;
    if (!cache_.start(sequence, match, spare_pages())) {
      draft.free_seats = 0;  // Or small requests would keep a large one out for ever.
      return;
    }
    sequence.landmarks = std::move(outlook.landmarks);
    seat(sequence);
    if (sequence.computed < sequence.prompt_tokens()) draft.prefilling.push_back(&sequence);
    serve(draft, sequence);
  }
}

void Scheduler::serve(Draft& draft, Sequence& sequence) {
  const bool in_prompt = sequence.computed < sequence.prompt_tokens();
  int end = in_prompt ? sequence.prompt_tokens() : sequence.length;
  if (limits_.recurrent) {
    const auto landmark = std::ranges::upper_bound(sequence.landmarks, sequence.computed);
    if (landmark != sequence.landmarks.end()) end = *landmark;
  }
  if (end - sequence.computed > draft.budget) {
    end = sequence.computed + draft.budget - (in_prompt ? draft.budget % limits_.chunk_tokens() : 0);
  }
  const int rows = cache_.extend_window(sequence, end) - sequence.computed;
  // If this one cannot move, no later one may overtake it.
  draft.budget = rows > 0 ? draft.budget - rows : 0;
  if (rows > 0) draft.work.push_back(advance(sequence, rows));
}

void Scheduler::fork_choices(Plan& plan, int source_work) {
  const Sequence& source = sequences_.at(plan.work[source_work].id);
  while (running() < limits_.seats) {
    Sequence* choice = queue_.after(source.id);
    if (choice == nullptr || !choice->can_fork_from(source) || !cache_.fork(*choice, source, spare_pages())) return;
    choice->length = source.length;
    choice->reached = source.reached;
    seat(*choice);
    plan.forks.push_back({choice->id, choice->slot, source_work});
  }
}

void Scheduler::seat(Sequence& sequence) {
  queue_.admit(sequence);
  sequence.stage = Sequence::Stage::kRunning;
  running_.push_back(&sequence);
}

// Room for the running sequences to grow in for a while, so that a newcomer is not preempted at once.
int Scheduler::spare_pages() const { return running() / 4; }

}  // namespace isobit
