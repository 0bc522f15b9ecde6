// The engine's thread. It plans and launches a step, and then reports the one before while the device works.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "engine/expert_log.h"
#include "engine/generation.h"
#include "engine/runner.h"
#include "scheduler/scheduler.h"

namespace isobit {

class StepLoop {
 public:
  StepLoop(Runner& runner, const SchedulerLimits& limits, bool runs_ahead);
  StepLoop(const StepLoop&) = delete;
  StepLoop& operator=(const StepLoop&) = delete;
  ~StepLoop();

  void submit(std::vector<std::shared_ptr<const Job>> jobs);
  void abort(RequestId id);
  // Counts at least what has been reported.
  EngineStats stats() const;

 private:
  using Generations = std::map<SequenceId, Generation>;

  struct Launch {
    Batch batch;
    std::vector<Harvest> harvests;
    bool depends_on_output = false;
    std::function<StepResults()> results;
  };

  struct Inbox {
    std::vector<std::shared_ptr<const Job>> jobs;
    std::vector<RequestId> aborts;
    bool closing = false;
  };

  void run();
  // Waits if there is nothing to do. Returns false when the engine is closing.
  bool take_inbox();
  void step();
  Launch prepare(Plan plan);
  void finish_pending();
  // Calls action(generation) unless the choice has ended. An Error ends that choice alone.
  template <typename Action>
  void with_generation(SequenceId id, const Action& action);
  void post(Generations::iterator choice, Output output);
  void end_all(FinishReason reason, const std::string& error);
  void deliver();

  // Only the engine's thread uses these.
  Runner& runner_;
  Scheduler scheduler_;
  ExpertLog expert_log_;
  bool runs_ahead_;
  Generations generations_;
  std::optional<Launch> pending_;
  std::vector<std::pair<std::shared_ptr<const Job>, Output>> outbox_;
  EngineStats counters_;
  std::optional<std::string> failure_;

  mutable std::mutex mutex_;
  std::condition_variable mail_;
  Inbox inbox_;
  EngineStats stats_;

  std::thread thread_;
};

}  // namespace isobit
