#pragma once

#include <optional>
#include <string_view>

namespace isobit {

// The dimensions of one of built_in_shapes(), in the form of a config.json.
std::optional<std::string_view> built_in_config(std::string_view name);

}  // namespace isobit
