// What an engine would make of a model, found without loading its weights. Part of the public API.
#pragma once

#include "base/json.h"
#include "engine/options.h"

namespace isobit {

// The report that docs/models.md describes. A model that does not fit is no error: its "problem" says why.
Json inspect_model(EngineOptions options);

// Whether this name loads with load_format "dummy" and no download.
bool is_built_in_model(std::string_view name);

}  // namespace isobit
