#include "checkpoint/hub/progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <indicators/progress_bar.hpp>
#include <iostream>
#include <utility>

#include "base/sizes.h"

namespace isobit {

namespace option = indicators::option;

Progress::Progress(std::string name, uint64_t total, uint64_t done)
    : name_(std::move(name)), total_(total), done_at_start_(done) {
  std::cerr << fmt::format("{} {} ({})\n", done > 0 ? "Resuming" : "Downloading", name_, format_bytes(total));
  if (isatty(STDERR_FILENO) == 0) return;
  bar_ = std::make_unique<indicators::ProgressBar>(option::BarWidth{30}, option::MaxProgress{total},
                                                   option::ShowPercentage{true}, option::Stream{std::cerr});
  show(done, "");
}

Progress::~Progress() {
  if (bar_ && !bar_->is_completed()) std::cerr << '\n';
}

void Progress::update(uint64_t done) {
  using namespace std::chrono_literals;
  const auto now = Clock::now();
  if (done < total_ && now - shown_ < (bar_ ? 100ms : 10s)) return;
  shown_ = now;
  done_at_start_ = std::min(done_at_start_, done);
  const double seconds = std::max(std::chrono::duration<double>(now - started_).count(), 1e-3);
  show(done, fmt::format(", {}/s", format_bytes(static_cast<size_t>((done - done_at_start_) / seconds))));
}

void Progress::show(uint64_t done, const std::string& rate) {
  const std::string amount = fmt::format("{} of {}{}", format_bytes(done), format_bytes(total_), rate);
  if (bar_) {
    bar_->set_option(option::PostfixText{fmt::format("{:38}", amount)});
    bar_->set_progress(done);
  } else {
    std::cerr << fmt::format("  {}% ({})\n", done * 100 / total_, amount);
  }
}

}  // namespace isobit
