// The one exception that isobit raises for bad input or a lack of resources. Its message is shown to the user as it
// stands, so it names the cause and the remedy.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace isobit {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
void require(bool holds, fmt::format_string<Args...> message, Args&&... args) {
  if (!holds) fail(message, std::forward<Args>(args)...);
}

}  // namespace isobit
