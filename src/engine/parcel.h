// Arrays that go to the device in one copy. The host's side is doubled, since the last copy may be pending.
#pragma once

#include <algorithm>
#include <array>
#include <ranges>
#include <span>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"
#include "ops/backend.h"

namespace isobit {

class Parcel {
 public:
  Parcel(Backend& backend, size_t capacity)
      : backend_(backend),
        capacity_(capacity),
        host_{backend.allocate_staging(capacity), backend.allocate_staging(capacity)},
        device_(backend.allocate(capacity)) {}

  template <typename T>
  static size_t room_for(size_t count) {
    return round_up(sizeof(T) * count, kAlignment);
  }

  // Returns the arrays' addresses on the device. Each depends only on the sizes of the arrays before it.
  template <typename... Arrays>
  auto send(int side, const Arrays&... arrays) {
    size_t used = 0;
    const auto put = [&]<typename Array>(const Array& array) {
      using T = std::ranges::range_value_t<Array>;
      const size_t offset = std::exchange(used, used + room_for<T>(array.size()));
      require(used <= capacity_, "a step is larger than the memory plan foresaw");
      std::ranges::copy(array, reinterpret_cast<T*>(host_[side].get() + offset));
      return reinterpret_cast<T*>(device_.get() + offset);
    };
    const std::tuple addresses{put(arrays)...};
    backend_.copy(device_.get(), host_[side].get(), used);
    return addresses;
  }

 private:
  Backend& backend_;
  size_t capacity_;
  std::array<Buffer, 2> host_;
  Buffer device_;
};

}  // namespace isobit
