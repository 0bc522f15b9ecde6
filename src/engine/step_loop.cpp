#include "engine/step_loop.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace isobit {

StepLoop::StepLoop(Runner& runner, const SchedulerLimits& limits, bool runs_ahead)
    : runner_(runner), scheduler_(limits), expert_log_(runner.routing()), runs_ahead_(runs_ahead), thread_([this] {
        run();
      }) {}

StepLoop::~StepLoop() {
  {
    const std::scoped_lock lock(mutex_);
    inbox_.closing = true;
  }
  mail_.notify_one();
  thread_.join();
}

void StepLoop::submit(std::vector<std::shared_ptr<const Job>> jobs) {
  const std::scoped_lock lock(mutex_);
  std::ranges::move(jobs, std::back_inserter(inbox_.jobs));
  mail_.notify_one();
}

void StepLoop::abort(RequestId id) {
  const std::scoped_lock lock(mutex_);
  inbox_.aborts.push_back(id);
  mail_.notify_one();
}

EngineStats StepLoop::stats() const {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

void StepLoop::run() {
  while (take_inbox()) {
    try {
      if (!failure_) step();
    } catch (const std::exception& error) {
      // After a fault the device's state is unknown, so nothing more may be computed.
      failure_ = std::string("the engine has failed and must be restarted: ") + error.what();
      pending_.reset();
    }
    if (failure_) end_all(FinishReason::kError, *failure_);
    deliver();
  }
  end_all(FinishReason::kAbort, "");
  deliver();
}

bool StepLoop::take_inbox() {
  std::unique_lock lock(mutex_);
  mail_.wait(lock, [&] {
    return !generations_.empty() || pending_ || !inbox_.jobs.empty() || !inbox_.aborts.empty() || inbox_.closing;
  });
  const Inbox inbox = std::exchange(inbox_, {});
  lock.unlock();

  for (const auto& job : inbox.jobs) {
    for (int choice = 0; choice < job->sampling.n; ++choice) {
      generations_.try_emplace(job->id + choice, job, choice);
      scheduler_.add({.id = job->id + choice,
                      .prompt = job->prompt,
                      .max_new_tokens = job->max_new_tokens,
                      .priority = job->priority,
                      .salt = job->salt,
                      .scores_prompt = job->sampling.prompt_logprobs.has_value()});
    }
  }
  for (const RequestId id : inbox.aborts) {
    for (auto next = generations_.lower_bound(id); next != generations_.end() && next->second.job()->id == id;) {
      const auto choice = next++;
      post(choice, choice->second.end(FinishReason::kAbort));
    }
  }
  return !inbox.closing;
}

template <typename Action>
void StepLoop::with_generation(SequenceId id, const Action& action) {
  const auto choice = generations_.find(id);
  if (choice == generations_.end()) return;
  std::optional<Output> output;
  try {
    output = action(choice->second);
  } catch (const Error& error) {
    output = choice->second.end(FinishReason::kError, error.what());
  }
  if (output) post(choice, std::move(*output));
}

void StepLoop::step() {
  Plan plan = scheduler_.plan();
  if (plan.work.empty()) {
    finish_pending();
    return;
  }
  Launch next = prepare(std::move(plan));
  runner_.forward(next.batch);

  // Penalties and masks need the last step's tokens. The device has this step's forward pass to do in the meantime.
  if (next.depends_on_output) finish_pending();
  for (const Harvest& harvest : next.harvests) {
    with_generation(harvest.id, [&](Generation& generation) {
      generation.steer(next.batch, harvest, runner_.settings().vocab_size);
      return std::nullopt;
    });
  }
  next.results = runner_.sample(next.batch);

  finish_pending();
  pending_ = std::move(next);
  if (!runs_ahead_) finish_pending();
}

StepLoop::Launch StepLoop::prepare(Plan plan) {
  Launch launch{.batch = {.copies = std::move(plan.copies)}};
  for (const Work& work : plan.work) {
    Generation& generation = generations_.at(work.id);
    if (const Job& job = *generation.job(); !generation.has_started() && work.id == job.id) {
      counters_.prompt_tokens += std::ssize(job.prompt);
      counters_.cached_tokens += work.position;
    }
    launch.harvests.push_back(generation.add_to(launch.batch, work));
    launch.depends_on_output |= work.generated && generation.depends_on_output();
  }
  for (const Fork& fork : plan.forks) {
    const Generation& source = generations_.at(plan.work[fork.work].id);
    launch.harvests.push_back(generations_.at(fork.id).fork(launch.batch, fork, source));
  }
  ++counters_.steps;
  counters_.computed_tokens += std::ssize(launch.batch.tokens);
  return launch;
}

// A choice that has ended since the launch never sees this step.
void StepLoop::finish_pending() {
  if (!pending_) return;
  const Batch& batch = pending_->batch;
  const StepResults results = pending_->results();
  expert_log_.record(batch, results.chosen_experts);
  for (const Harvest& harvest : pending_->harvests) {
    with_generation(harvest.id, [&](Generation& generation) {
      if (generation.job()->returns_experts) {
        expert_log_.extend(generation.routed_experts(), batch, batch.spans[harvest.span]);
      }
      return generation.receive(harvest, results.samples);
    });
  }
  pending_.reset();
}

void StepLoop::post(Generations::iterator choice, Output output) {
  counters_.generated_tokens += std::ssize(output.tokens);
  const Output& posted = outbox_.emplace_back(choice->second.job(), std::move(output)).second;
  if (posted.finish) {
    scheduler_.remove(choice->first);
    generations_.erase(choice);
  } else {
    for (const OutputToken& token : posted.tokens) scheduler_.append(choice->first, token.id);
  }
}

void StepLoop::end_all(FinishReason reason, const std::string& error) {
  while (!generations_.empty()) post(generations_.begin(), generations_.begin()->second.end(reason, error));
}

void StepLoop::deliver() {
  counters_.running = scheduler_.running();
  counters_.waiting = scheduler_.waiting();
  counters_.cache_usage = scheduler_.cache_usage();
  counters_.graph_replays = runner_.graph_replays();
  counters_.preemptions = scheduler_.preemptions();
  counters_.healthy = !failure_;
  {
    const std::scoped_lock lock(mutex_);
    stats_ = counters_;
  }
  for (auto& [job, output] : outbox_) job->callback(std::move(output));
  outbox_.clear();
}

}  // namespace isobit
