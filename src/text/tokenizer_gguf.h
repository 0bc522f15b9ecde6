// The tokenizer and the chat templates in a GGUF file's metadata.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/gguf_file.h"
#include "text/tokenizer_spec.h"

namespace isobit {

// Nothing if the file has no tokenizer.
std::optional<TokenizerSpec> read_gguf_tokenizer(const GgufFile& file);

// As ChatTemplate's constructor takes them.
std::map<std::string, std::string> read_gguf_templates(const GgufFile& file);
std::map<std::string, std::string> read_gguf_named_tokens(const GgufFile& file);

}  // namespace isobit
