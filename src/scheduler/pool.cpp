#include "scheduler/pool.h"

#include <algorithm>
#include <utility>

namespace isobit {

Pool::Taken Pool::take() {
  int32_t unit = touched();
  if (!free_.empty()) {
    unit = free_.back();
    free_.pop_back();
  } else if (touched() == size_.units || idle_ > size_.most_idle) {
    unit = oldest_;
    end_idling(unit);
  } else {
    units_.emplace_back();
  }
  ++held_;
  units_[unit].holders = 1;
  return {unit, std::exchange(units_[unit].owner, kNoUnit)};
}

void Pool::hold(int32_t unit) {
  if (units_[unit].holders++ > 0) return;
  end_idling(unit);
  ++held_;
}

void Pool::release(int32_t unit, bool expendable) {
  if (--units_[unit].holders > 0) return;
  --held_;
  if (owner(unit) == kNoUnit) {
    free_.push_back(unit);
    return;
  }
  const int32_t older = expendable ? kNoUnit : newest_;
  const int32_t newer = expendable ? oldest_ : kNoUnit;
  link(older, unit);
  link(unit, newer);
  ++idle_;
}

void Pool::disown(int32_t unit) {
  units_[unit].owner = kNoUnit;
  if (holders(unit) > 0) return;
  end_idling(unit);
  free_.push_back(unit);
}

void Pool::link(int32_t older, int32_t newer) {
  (older == kNoUnit ? oldest_ : units_[older].newer) = newer;
  (newer == kNoUnit ? newest_ : units_[newer].older) = older;
}

void Pool::end_idling(int32_t unit) {
  link(units_[unit].older, units_[unit].newer);
  --idle_;
}

bool Pool::is_consistent() const {
  std::vector<int> places(units_.size());
  for (const int32_t unit : free_) places[unit] += owner(unit) == kNoUnit ? 1 : 2;
  for (int32_t unit = oldest_; unit != kNoUnit; unit = units_[unit].newer)
    places[unit] += owner(unit) == kNoUnit ? 2 : 1;
  for (int32_t unit = 0; unit < touched(); ++unit) places[unit] += holders(unit) > 0 ? 1 : 0;
  return std::ranges::count(places, 1) == touched() && touched() <= size_.units &&
         held_ + idle_ + std::ssize(free_) == touched() &&
         held_ == std::ranges::count_if(units_, [](const Unit& unit) { return unit.holders > 0; });
}

}  // namespace isobit
