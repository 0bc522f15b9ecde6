// One download's progress on stderr: a bar on a terminal, and a plain line now and then in a log.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

namespace indicators {
class ProgressBar;
}

namespace isobit {

class Progress {
 public:
  Progress(std::string name, uint64_t total, uint64_t done);
  ~Progress();

  void update(uint64_t done);

 private:
  using Clock = std::chrono::steady_clock;

  void show(uint64_t done, const std::string& rate);

  std::string name_;
  uint64_t total_;
  uint64_t done_at_start_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point shown_ = started_;
  std::unique_ptr<indicators::ProgressBar> bar_;
};

}  // namespace isobit
