#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace isobit {

// The dimensions of one of built_in_shapes(), in the form of a config.json. The name may end in "-FP8" or in a GGUF
// type such as ":Q4_K_M".
std::optional<std::string> built_in_config(std::string_view name);

}  // namespace isobit
