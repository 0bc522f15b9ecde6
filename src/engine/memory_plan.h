// Divides the device's memory once, at start-up, so that no admitted request can run out of it.
#pragma once

#include <string>
#include <vector>

#include "engine/options.h"
#include "models/model.h"
#include "scheduler/plan.h"

namespace isobit {

struct MemoryPlan {
  SchedulerLimits scheduler;
  StepLimits step;
  StateCounts counts;
  ModelNeeds needs;
  std::vector<std::string> notices;

  size_t cache_bytes() const {
    return needs.page_bytes * counts.pages + needs.window_page_bytes * counts.window_pages +
           needs.slot_bytes * counts.slots;
  }
};

// Fails, with the remedy, if the model or the context that was asked for does not fit.
MemoryPlan plan_memory(const EngineOptions& options, const ModelConfig& config, const Model& model,
                       const Backend& backend);

}  // namespace isobit
