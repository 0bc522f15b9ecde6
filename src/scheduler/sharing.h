// Guesses which parts of a prompt others will share. A wrong guess costs time, and never changes a result.
#pragma once

#include <span>
#include <vector>

#include "scheduler/cache.h"

namespace isobit {

struct Outlook {
  bool should_wait = false;  // a running sequence is about to compute something that this one can use
  std::vector<int> landmarks;
};

// `prefilling` are the running sequences that had work left on their prompts when this step's planning began.
Outlook outlook_for(const Sequence& sequence, const Match& match, std::span<Sequence* const> prefilling,
                    const SchedulerLimits& limits);

}  // namespace isobit
