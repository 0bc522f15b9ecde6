#include "text/grammar/supervision.h"

#include <algorithm>
#include <array>
#include <ctime>

namespace isobit {
namespace {

// These leave the constraint as near to met as schema writers expect.
constexpr std::array<std::string_view, 3> kHarmlessWarnings = {"falling back to anyOf", "is not recognized",
                                                               "format combined with minLength"};
constexpr unsigned kWorkPerClockReading = 512;

thread_local Supervision* current = nullptr;
thread_local unsigned work = 0;

CpuTime cpu_time() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return std::chrono::seconds(now.tv_sec) + CpuTime(now.tv_nsec);
}

}  // namespace

OutOfTime::OutOfTime()
    : Error(
          "the structured output's schema or grammar is too complex to follow quickly; remove nested repetitions, or "
          "use fewer optional properties") {}

Supervision::Supervision(CpuTime allowance, Unenforceable unenforceable)
    : start_(cpu_time()), allowance_(allowance), unenforceable_(unenforceable) {
  current = this;
}

Supervision::~Supervision() { current = nullptr; }

CpuTime Supervision::spent() const { return cpu_time() - start_; }

void Supervision::check_time() const {
  if (spent() > allowance_) throw OutOfTime();
}

void Supervision::note_warning(const std::string& warning) {
  const auto is_in_warning = [&](std::string_view part) { return warning.find(part) != std::string::npos; };
  if (first_warning_.empty() && std::ranges::none_of(kHarmlessWarnings, is_in_warning)) first_warning_ = warning;
}

void Supervision::check_warnings() const {
  require(first_warning_.empty() || unenforceable_ == Unenforceable::kIgnore,
          "part of it cannot be enforced, so remove that part: {}", first_warning_);
}

}  // namespace isobit

// NOLINTBEGIN(readability-identifier-naming): xgrammar names these.
namespace xgrammar {

void CountWork() {
  if (++isobit::work % isobit::kWorkPerClockReading == 0 && isobit::current != nullptr) isobit::current->check_time();
}

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw isobit::Error(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& message) {
  if (isobit::current != nullptr) isobit::current->note_warning(message);
}

}  // namespace xgrammar
// NOLINTEND(readability-identifier-naming)
