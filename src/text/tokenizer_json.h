#pragma once

#include <filesystem>

#include "text/tokenizer_spec.h"

namespace isobit {

// Reads a folder's tokenizer.json, amended by its tokenizer_config.json as transformers amends it. A component that is
// not supported is refused by name.
TokenizerSpec read_tokenizer_json(const std::filesystem::path& folder);

}  // namespace isobit
