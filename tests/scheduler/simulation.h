// The real scheduler, driving a fake model whose next token hashes all that it reads through its page tables and from
// its slot.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "scheduler/scheduler.h"

namespace isobit {

// So few that unrelated sequences often agree for a page.
constexpr int kFakeVocabulary = 3;

constexpr int32_t token_from(uint64_t hash) { return static_cast<int32_t>(hash % kFakeVocabulary); }

// Each makes the scheduler, or what carries out its plans, wrong in one way.
enum class Bug : uint8_t {
  kNone,
  kIgnoresSalt,
  kReusesTheOtherForm,
  kFreesTheWindowEarly,
  kHitsWithoutSnapshot,
  kSkipsPageCopies,
  kSkipsWindowPageCopies,
  kSkipsSlotCopies,
  kCopiesAfterTheStep,
  kCachesTheWrongToken,
  kHitsWhenScoring,
  kKeepsCancelledSequences,
};

struct FakeRequest {
  std::vector<int32_t> prompt;
  int max_new_tokens = 1;
  int choices = 1;
  int priority = 0;
  std::vector<int32_t> salt;
  bool scores_prompt = false;
  bool may_stop = false;
};

struct FakeResult {
  std::vector<uint64_t> scores;  // a hash for each row of the prompt, if they were asked for
  std::vector<uint64_t> hashes;  // from which each generated token was drawn

  bool operator==(const FakeResult&) const = default;
};

// What a choice must give. It uses no scheduler and no page.
FakeResult solo_run(const FakeRequest& request, int choice, const SchedulerLimits& model);

// A broken rule raises Error.
class Simulation {
 public:
  struct Counters {
    int64_t rows = 0;
    int64_t cached_tokens = 0;
    int64_t forks = 0;
  };

  // If it `runs_ahead`, as on a GPU, the host learns a token one step after the step that sampled it.
  explicit Simulation(const SchedulerLimits& limits, bool runs_ahead = true, Bug bug = Bug::kNone);

  // Returns the first choice's id.
  SequenceId add(const FakeRequest& request);
  void cancel(SequenceId first_choice);
  void step();
  // Steps until all have ended, and checks that nothing is held any more.
  void drain();

  const Scheduler& scheduler() const { return scheduler_; }
  const Counters& counters() const { return counters_; }
  const std::map<SequenceId, FakeResult>& finished() const { return finished_; }
  const std::vector<Work>& last_work() const { return last_work_; }

 private:
  struct Choice {
    std::shared_ptr<const FakeRequest> request;
    int index;
    bool started = false;
    std::vector<int32_t> tokens;
    FakeResult result;
  };

  void copy(const std::vector<Copy>& copies);
  void check_shape(const Plan& plan) const;
  uint64_t compute(const Work& work, Choice& choice);
  uint64_t& entry(Store store, const Work& work, int position, bool writing);
  void deliver(SequenceId id, uint64_t hash);

  SchedulerLimits limits_;
  bool runs_ahead_;
  Bug bug_;
  Scheduler scheduler_;
  std::array<std::vector<uint64_t>, kStoreCount> memory_;
  std::vector<int32_t> last_sampled_;
  // Spans of one step run in no order, so a page that one writes must be used by no other.
  std::map<std::pair<Store, int32_t>, std::pair<SequenceId, bool>> users_;
  std::vector<std::shared_ptr<const FakeRequest>> requests_;
  std::map<SequenceId, Choice> live_;
  std::map<SequenceId, uint64_t> in_flight_;
  std::map<SequenceId, FakeResult> finished_;
  std::vector<Work> last_work_;
  SequenceId next_id_ = 0;
  Counters counters_;
};

}  // namespace isobit
