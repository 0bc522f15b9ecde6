// The ranges of options and requests. Each check fails with the field's name, its value and what is allowed.
#pragma once

#include <span>

#include "engine/engine.h"
#include "ops/tensors.h"

namespace isobit {

void check_options(const EngineOptions& options);
void check_token_ids(std::span<const int32_t> ids, std::string_view what, const EngineInfo& info);
void check_request(const Request& request, const EngineInfo& info);

// Takes the spellings of other engines and of torch too.
Dtype parse_dtype(std::string_view name);
std::string_view dtype_name(Dtype dtype);

}  // namespace isobit
