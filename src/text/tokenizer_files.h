// The JSON files of a tokenizer. They are read as a stream of events, since a Json object takes quadratic time to fill.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "base/json.h"
#include "text/tokenizer_spec.h"

namespace isobit {

// Puts the vocabulary and the merges into `spec`, and returns the rest of a tokenizer.json.
Json read_tokenizer_file(const std::filesystem::path& path, TokenizerSpec& spec);

// A folder's tokenizer_config.json, with what older folders keep in special_tokens_map.json. Empty if it has neither.
Json read_tokenizer_config(const std::filesystem::path& folder);

// Without any "Fast" at its end.
std::string tokenizer_class(const Json& config);

// The text of bos_token, image_token and the like.
std::map<std::string, std::string> named_tokens(const Json& config);

// Refuses an id so large that a table by id would exhaust memory.
int32_t checked_token_id(int64_t id);

}  // namespace isobit
