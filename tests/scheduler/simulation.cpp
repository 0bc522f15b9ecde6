#include "scheduler/simulation.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/random.h"

namespace isobit {
namespace {

bool has_ended(const FakeRequest& request, const FakeResult& result) {
  const bool stops = request.may_stop && !result.hashes.empty() && result.hashes.back() % 23 == 0;
  return stops || std::ssize(result.hashes) == request.max_new_tokens;
}

// One row of the model. `entry(store, position, writing)` is a place in a KV cache. The salt changes the bits, which
// no real model's does, so that a hit across salts shows.
template <typename Entry>
uint64_t run_row(const SchedulerLimits& model, const FakeRequest& request, int position, int32_t token, uint64_t& state,
                 const Entry& entry) {
  const bool other_form = model.two_forms && position >= std::ssize(request.prompt);
  uint64_t hash = random_bits(random_bits(token, other_form ? 1 : 0), request.salt.empty() ? 0 : request.salt[0]);
  if (model.recurrent) hash = state = random_bits(position == 0 ? 0 : state, hash);
  const auto attend = [&](Store store, int first_key) {
    entry(store, position, true) = hash;
    for (int key = first_key; key <= position; ++key) hash = random_bits(hash, entry(store, key, false));
  };
  if (model.window > 0) attend(kWindowPages, std::max(position - model.window + 1, 0));
  attend(kPages, 0);
  return hash;
}

SchedulerLimits as_misread(SchedulerLimits limits, Bug bug) {
  if (bug == Bug::kReusesTheOtherForm) limits.two_forms = false;
  if (bug == Bug::kFreesTheWindowEarly && limits.window > 1) --limits.window;
  if (bug == Bug::kHitsWithoutSnapshot) limits.recurrent = false;
  return limits;
}

}  // namespace

FakeResult solo_run(const FakeRequest& request, int choice, const SchedulerLimits& model) {
  FakeResult result;
  std::vector<int32_t> tokens = request.prompt;
  std::array<std::vector<uint64_t>, kStoreCount> memory;
  memory.fill(std::vector<uint64_t>(tokens.size() + request.max_new_tokens));
  const auto entry = [&](Store store, int position, bool /*writing*/) -> uint64_t& { return memory[store][position]; };
  uint64_t state = 0;
  for (int position = 0; position < std::ssize(tokens); ++position) {
    const uint64_t hash = run_row(model, request, position, tokens[position], state, entry);
    if (request.scores_prompt && position < std::ssize(request.prompt)) result.scores.push_back(hash);
    if (position + 1 < std::ssize(tokens) || has_ended(request, result)) continue;
    result.hashes.push_back(random_bits(hash, choice));
    if (!has_ended(request, result)) tokens.push_back(token_from(result.hashes.back()));
  }
  return result;
}

Simulation::Simulation(const SchedulerLimits& limits, bool runs_ahead, Bug bug)
    : limits_(limits),
      runs_ahead_(runs_ahead),
      bug_(bug),
      scheduler_(as_misread(limits, bug)),
      last_sampled_(limits.pools[kSlots].units) {
  for (const Store store : {kPages, kWindowPages, kSlots}) {
    memory_[store].resize(size_t{1} * limits.pools[store].units * (store == kSlots ? 1 : limits.page_tokens));
  }
}

SequenceId Simulation::add(const FakeRequest& request) {
  const auto& kept = requests_.emplace_back(std::make_shared<FakeRequest>(request));
  for (int index = 0; index < request.choices; ++index) {
    live_[next_id_] = {.request = kept, .index = index, .tokens = request.prompt};
    scheduler_.add({.id = next_id_++,
                    .prompt = kept->prompt,
                    .max_new_tokens = request.max_new_tokens,
                    .priority = request.priority,
                    .salt = bug_ == Bug::kIgnoresSalt ? std::span<const int32_t>() : kept->salt,
                    .scores_prompt = request.scores_prompt && bug_ != Bug::kHitsWhenScoring});
  }
  return next_id_ - request.choices;
}

void Simulation::cancel(SequenceId first_choice) {
  std::erase_if(live_, [&](const auto& item) {
    if (item.first - item.second.index != first_choice) return false;
    if (bug_ != Bug::kKeepsCancelledSequences) scheduler_.remove(item.first);
    return true;
  });
}

void Simulation::step() {
  const Plan plan = scheduler_.plan();
  scheduler_.audit();
  check_shape(plan);
  last_work_ = plan.work;

  if (bug_ != Bug::kCopiesAfterTheStep) copy(plan.copies);
  std::map<SequenceId, uint64_t> sampled;
  const auto sample = [&](SequenceId id, int slot, uint64_t row) {
    sampled[id] = random_bits(row, live_.at(id).index);
    last_sampled_.at(slot) = token_from(sampled[id]);
  };
  std::vector<uint64_t> last_rows;
  users_.clear();
  for (const Work& work : plan.work) {
    last_rows.push_back(compute(work, live_.at(work.id)));
    if (work.reaches_end) sample(work.id, work.slot, last_rows.back());
  }
  for (const Fork& fork : plan.forks) {
    Choice& choice = live_.at(fork.id);
    require(!std::exchange(choice.started, true), "a choice that had started was forked");
    choice.result.scores = live_.at(plan.work[fork.work].id).result.scores;
    sample(fork.id, fork.slot, last_rows[fork.work]);
    ++counters_.forks;
  }
  if (bug_ == Bug::kCopiesAfterTheStep) copy(plan.copies);

  if (runs_ahead_) std::swap(sampled, in_flight_);
  for (const auto& [id, hash] : sampled) deliver(id, hash);
}

void Simulation::drain() {
  for (int steps = 0; !live_.empty(); ++steps) {
    require(steps < 10000, "stuck");
    step();
  }
  scheduler_.audit();
  require(scheduler_.running() + scheduler_.waiting() == 0 && scheduler_.cache_usage() == 0, "something is still held");
}

void Simulation::copy(const std::vector<Copy>& copies) {
  constexpr std::array kSkippedBy = {Bug::kSkipsPageCopies, Bug::kSkipsWindowPageCopies, Bug::kSkipsSlotCopies};
  for (const auto& [store, to, from] : copies) {
    require(to != from, "a copy onto itself");
    const int size = store == kSlots ? 1 : limits_.page_tokens;
    if (bug_ != kSkippedBy[store]) std::copy_n(&memory_[store].at(from * size), size, &memory_[store].at(to * size));
  }
}

void Simulation::check_shape(const Plan& plan) const {
  std::set<int> slots;
  int rows = 0;
  for (const Work& work : plan.work) {
    require(live_.contains(work.id), "work for a sequence that has ended");
    const auto prompt = std::ssize(live_.at(work.id).request->prompt);
    require(work.rows > 0 && slots.insert(work.slot).second, "empty work, or a slot used twice");
    require(work.generated ? work.position >= prompt : work.position + work.rows <= prompt,
            "a token in the wrong form");
    require(work.generated || work.position % as_misread(limits_, bug_).chunk_tokens() == 0, "a chunk was cut");
    rows += work.rows;
  }
  for (const Fork& fork : plan.forks) {
    require(live_.contains(fork.id) && slots.insert(fork.slot).second, "a fork that has ended, or a slot used twice");
  }
  require(std::ranges::is_partitioned(plan.work, &Work::generated), "generated work must come first");
  require(rows <= limits_.max_rows() && std::ssize(slots) <= limits_.seats, "the step is too large");
}

uint64_t Simulation::compute(const Work& work, Choice& choice) {
  if (!std::exchange(choice.started, true)) counters_.cached_tokens += work.position;
  counters_.rows += work.rows;
  const FakeRequest& request = *choice.request;
  const auto paged = [&](Store store, int position, bool writing) -> uint64_t& {
    return entry(store, work, position, writing);
  };
  uint64_t hash = 0;
  for (int position = work.position; position < work.position + work.rows; ++position) {
    const int32_t token = position < std::ssize(choice.tokens) ? choice.tokens[position] : last_sampled_.at(work.slot);
    hash = run_row(limits_, request, position, token, memory_[kSlots].at(work.slot), paged);
    std::vector<uint64_t>& scores = choice.result.scores;
    if (request.scores_prompt && !work.generated && position == std::ssize(scores)) scores.push_back(hash);
  }
  return hash;
}

uint64_t& Simulation::entry(Store store, const Work& work, int position, bool writing) {
  const std::span table = store == kPages ? work.pages : work.window_pages;
  require(position / limits_.page_tokens < std::ssize(table), "a page table is too short");
  const int32_t page = table[position / limits_.page_tokens];
  auto& [user, written] = users_.try_emplace({store, page}, work.id, false).first->second;
  written |= writing;
  require(user == work.id || !written, "two spans race for a page");
  return memory_[store].at(page * limits_.page_tokens + position % limits_.page_tokens);
}

void Simulation::deliver(SequenceId id, uint64_t hash) {
  const auto found = live_.find(id);
  if (found == live_.end()) return;
  Choice& choice = found->second;
  if (choice.request->max_new_tokens > 0) choice.result.hashes.push_back(hash);
  if (has_ended(*choice.request, choice.result)) {
    require(finished_.emplace(id, choice.result).second, "a sequence ended twice");
    scheduler_.remove(id);
    live_.erase(found);
    return;
  }
  choice.tokens.push_back(token_from(hash));
  scheduler_.append(id, bug_ == Bug::kCachesTheWrongToken ? 0 : token_from(hash));
}

}  // namespace isobit
