// What the options mean for the layers below, for an engine and for inspecting a model alike.
#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"
#include "engine/options.h"
#include "models/parameters.h"
#include "ops/backend.h"

namespace isobit {

std::unique_ptr<Backend> make_backend(const EngineOptions& options);
CheckpointSource checkpoint_source(const EngineOptions& options);
ModelOptions model_options(const EngineOptions& options);

}  // namespace isobit
