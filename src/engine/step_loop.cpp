#include "engine/step_loop.h"

#include <algorithm>
#include <utility>

namespace isobit {

StepLoop::StepLoop(Runner& runner, const SchedulerLimits& limits, bool runs_ahead)
    : runner_(runner), scheduler_(limits), pages_(limits.pages), runs_ahead_(runs_ahead), thread_([this] { run(); }) {}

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
  }
  end_all(FinishReason::kAbort, "");
}

bool StepLoop::take_inbox() {
  std::unique_lock lock(mutex_);
  stats_ = {.running = scheduler_.running(),
            .waiting = scheduler_.waiting(),
            .cache_usage = 1 - static_cast<double>(scheduler_.free_pages()) / pages_,
            .steps = steps_,
            .graph_replays = runner_.graph_replays(),
            .preemptions = scheduler_.preemptions(),
            .healthy = !failure_};
  mail_.wait(lock, [&] {
    return !generations_.empty() || pending_ || !inbox_.jobs.empty() || !inbox_.aborts.empty() || inbox_.closing;
  });
  const Inbox inbox = std::exchange(inbox_, {});
  lock.unlock();

  for (const auto& job : inbox.jobs) {
    for (int choice = 0; choice < job->sampling.n; ++choice) {
      generations_.try_emplace(job->id + choice, job, choice);
      scheduler_.add(job->id + choice, static_cast<int>(job->prompt.size()), job->max_new_tokens);
    }
  }
  for (const RequestId id : inbox.aborts) {
    auto choice = generations_.lower_bound(id);
    for (; choice != generations_.end() && choice->second.job().id == id; choice = generations_.erase(choice)) {
      choice->second.end(FinishReason::kAbort);
      scheduler_.remove(choice->first);
    }
  }
  return !inbox.closing;
}

void StepLoop::step() {
  std::optional<Launched> next = launch();
  finish_pending();
  pending_ = std::move(next);

  const auto cannot_wait = [&](const auto& entry) {
    const auto found = generations_.find(entry.first);
    return found != generations_.end() && found->second.needs_each_token_at_once();
  };
  if (pending_ && (!runs_ahead_ || std::ranges::any_of(pending_->harvests, cannot_wait))) finish_pending();
}

std::optional<StepLoop::Launched> StepLoop::launch() {
  Batch batch;
  Launched launched;
  for (const Work& work : scheduler_.plan()) {
    launched.harvests.emplace_back(work.id, generations_.at(work.id).add_to(batch, work));
  }
  if (batch.tokens.empty()) return std::nullopt;
  launched.results = runner_.launch(batch);
  ++steps_;
  return launched;
}

void StepLoop::finish_pending() {
  if (!pending_) return;
  std::span<const Sample> samples = pending_->results();
  for (const auto& [id, harvest] : pending_->harvests) {
    // A choice that has ended since the launch never sees this step.
    const auto found = generations_.find(id);
    if (found != generations_.end() && found->second.receive(harvest, samples.first(harvest.samples()))) {
      scheduler_.remove(id);
      generations_.erase(found);
    }
    samples = samples.subspan(harvest.samples());
  }
  pending_.reset();
}

void StepLoop::end_all(FinishReason reason, const std::string& error) {
  for (auto& [id, generation] : std::exchange(generations_, {})) {
    generation.end(reason, error);
    scheduler_.remove(id);
  }
}

}  // namespace isobit
