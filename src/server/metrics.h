// Prometheus metrics under vLLM's names. Counts come from the engine; times are taken here, from a request's arrival.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "engine/engine.h"

namespace isobit {

class Metrics {
 public:
  using Clock = std::chrono::steady_clock;

  // One choice's way so far.
  struct Timeline {
    Clock::time_point arrived;
    int prompt_tokens = 0;
    int generated_tokens = 0;
    Clock::time_point first_token;
    Clock::time_point last_token;
  };

  Metrics();
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;
  ~Metrics();

  // These may be called from any thread.
  void record(const Output& news, Timeline& timeline);
  std::string to_text(const EngineInfo& info, const EngineStats& stats) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace isobit
