// The engine's thread. It plans and launches a step, and then reports the one before while the device works.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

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

  // A job's choices take the sequence ids from its own id on.
  void submit(std::vector<std::shared_ptr<const Job>> jobs);
  void abort(RequestId id);
  EngineStats stats() const;

 private:
  struct Launched {
    std::vector<std::pair<SequenceId, Harvest>> harvests;
    Runner::Results results;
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
  std::optional<Launched> launch();
  void finish_pending();
  void end_all(FinishReason reason, const std::string& error);

  // Only the engine's thread uses these.
  Runner& runner_;
  Scheduler scheduler_;
  int pages_;
  bool runs_ahead_;
  std::map<SequenceId, Generation> generations_;
  std::optional<Launched> pending_;
  int64_t steps_ = 0;
  std::optional<std::string> failure_;

  mutable std::mutex mutex_;
  std::condition_variable mail_;
  Inbox inbox_;
  EngineStats stats_;

  std::thread thread_;
};

}  // namespace isobit
