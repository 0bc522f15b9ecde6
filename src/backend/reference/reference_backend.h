// Plain loops that define each op, for tests. They compute in float64 and store float32, whatever the dtype.
#pragma once

#include <memory>

#include "ops/backend.h"

namespace isobit {

std::unique_ptr<Backend> make_reference_backend();

}  // namespace isobit
