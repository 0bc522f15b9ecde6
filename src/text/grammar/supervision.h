// xgrammar runs only under a Supervision, which bounds its time and hears its warnings. Its errors become Errors.
#pragma once

#include <chrono>

#include "base/error.h"

namespace isobit {

// Of the calling thread's CPU time, so that a busy machine refuses nothing that an idle one would serve.
using CpuTime = std::chrono::nanoseconds;

class OutOfTime : public Error {
 public:
  OutOfTime();
};

// What to do when xgrammar warns that it will ignore part of a constraint.
enum class Unenforceable : uint8_t { kRefuse, kIgnore };

// Covers this thread's calls until it is destroyed. They may not nest.
class Supervision {
 public:
  explicit Supervision(CpuTime allowance, Unenforceable unenforceable = Unenforceable::kIgnore);
  Supervision(const Supervision&) = delete;
  Supervision& operator=(const Supervision&) = delete;
  ~Supervision();

  CpuTime spent() const;
  void check_time() const;
  void note_warning(const std::string& warning);
  // Warnings come from destructors, so they are raised here.
  void check_warnings() const;

 private:
  CpuTime start_;
  CpuTime allowance_;
  Unenforceable unenforceable_;
  std::string first_warning_;
};

}  // namespace isobit
