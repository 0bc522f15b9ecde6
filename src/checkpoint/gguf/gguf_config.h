#pragma once

#include "checkpoint/config_json.h"
#include "checkpoint/gguf/gguf_model.h"

namespace isobit {

// Restates the metadata as transformers' configs, so that those have one reader and --hf-overrides has one meaning.
Configs read_gguf_configs(const GgufModel& model, const CheckpointSource& source);

}  // namespace isobit
