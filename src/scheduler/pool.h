// Pages or slots, by number. A unit is free, held by sequences, or idle: kept only as an entry of the prefix cache.
#pragma once

#include <cstdint>
#include <vector>

#include "scheduler/plan.h"

namespace isobit {

constexpr int32_t kNoUnit = -1;

class Pool {
 public:
  struct Taken {
    int32_t unit;
    int32_t evicted_owner;  // or kNoUnit
  };

  explicit Pool(const PoolSize& size) : size_(size) {}

  int available() const { return size_.units - held_; }
  int touched() const { return static_cast<int>(units_.size()); }
  int holders(int32_t unit) const { return units_[unit].holders; }
  int32_t owner(int32_t unit) const { return units_[unit].owner; }

  // One must be available. It comes with one holder and no owner.
  Taken take();
  void hold(int32_t unit);
  // An owned unit becomes idle with its last holder: the last to be evicted, or the first if `expendable`.
  void release(int32_t unit, bool expendable = false);
  // The owner is the page of the prefix tree for which this unit, which must be held, is kept.
  void set_owner(int32_t unit, int32_t owner) { units_[unit].owner = owner; }
  void disown(int32_t unit);

  // Whether each touched unit is in exactly the list that it should be in.
  bool is_consistent() const;

 private:
  struct Unit {
    int holders = 0;
    int32_t owner = kNoUnit;
    int32_t older = kNoUnit;
    int32_t newer = kNoUnit;
  };

  void link(int32_t older, int32_t newer);
  void end_idling(int32_t unit);

  PoolSize size_;
  std::vector<Unit> units_;  // grows as units are first used, like the resident memory behind them
  std::vector<int32_t> free_;
  int32_t oldest_ = kNoUnit;
  int32_t newest_ = kNoUnit;
  int held_ = 0;
  int idle_ = 0;
};

}  // namespace isobit
