// Reads transformers' config.json and generation_config.json.
#pragma once

#include <string>
#include <string_view>

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"

namespace isobit {

struct Configs {
  ModelConfig model;
  GenerationConfig generation;
};

// Applies the source's overrides and its check_family. Errors start with `where`.
Configs parse_config(std::string_view text, const std::string& where, const CheckpointSource& source);

void add_generation_config(std::string_view text, const std::string& where, Configs& configs);

}  // namespace isobit
