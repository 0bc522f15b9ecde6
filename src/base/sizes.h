// Arithmetic on sizes. Every size that comes from a file goes through checked_product.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

namespace isobit {

template <typename T>
constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Fails, naming `what`, if a factor is negative or the product overflows.
int64_t checked_product(std::span<const int64_t> factors, std::string_view what);

// For messages: "7.8 GiB".
std::string format_bytes(size_t bytes);

}  // namespace isobit
