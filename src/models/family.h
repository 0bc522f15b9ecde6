// A family is one file in families/ and one entry in the list in family.cpp.
#pragma once

#include <string_view>

#include "models/block.h"

namespace isobit {

struct Family {
  std::string_view name;  // transformers' model_type
  void (*add_layer)(const Scope& layer, int index, Blocks& blocks);
};

extern const Family kLlama;
extern const Family kQwen2;
extern const Family kQwen3;
extern const Family kQwen3Moe;
extern const Family kQwen35;
extern const Family kQwen35Moe;
extern const Family kGemma3;

// Fails with the list of families if there is none of this name.
const Family& find_family(std::string_view name);

}  // namespace isobit
