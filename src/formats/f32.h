#pragma once

#include <string_view>

namespace isobit {

struct F32 {
  static constexpr std::string_view kName = "F32";
  static constexpr int kValues = 1;

  float value;

  constexpr float decode(int /*index*/ = 0) const { return value; }
  static constexpr F32 nearest(float value) { return {value}; }
};

}  // namespace isobit
