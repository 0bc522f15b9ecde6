#include "base/sizes.h"

#include <fmt/ranges.h>

#include "base/error.h"

namespace isobit {

int64_t checked_product(std::span<const int64_t> factors, std::string_view what) {
  int64_t product = 1;
  for (const int64_t factor : factors) {
    if (factor < 0 || __builtin_mul_overflow(product, factor, &product)) {
      fail("{} has the impossible size {}", what, fmt::join(factors, " x "));
    }
  }
  return product;
}

std::string format_bytes(size_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.1f} MiB", mebibytes) : fmt::format("{:.1f} GiB", mebibytes / 1024);
}

}  // namespace isobit
