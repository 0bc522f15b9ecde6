// A config.json has several spellings. This brings them to one, so that an override in any spelling wins over a file
// in any other.
#pragma once

#include <string>

#include "base/json.h"

namespace isobit {

constexpr const char* kRopeKey = "rope_parameters";
constexpr const char* kWindowRopeKey = "window_rope_parameters";

// The keys of `text_config` at the top level, everything about rope under the two keys above, and `overrides` on top.
Json flat_config(const Json& config, const std::string& where, const Json& overrides);

}  // namespace isobit
