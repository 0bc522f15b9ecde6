// The format that each matrix would have in a real checkpoint of the config's quantization scheme.
#pragma once

#include <string_view>

#include "checkpoint/config.h"
#include "formats/format.h"

namespace isobit {

Format dummy_format(const ModelConfig& config, std::string_view name, int64_t columns);

}  // namespace isobit
