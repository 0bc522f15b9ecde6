#pragma once

#include "checkpoint/config.h"
#include "checkpoint/fields.h"

namespace isobit {

// Reads a `quantization_config` object, which may be empty. Refuses a scheme that cannot be run, before any download.
QuantizationConfig read_quantization(const Fields& fields);

}  // namespace isobit
