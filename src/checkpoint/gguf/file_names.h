// What the names of GGUF files say: which quantization each holds, and which are parts of one model.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/model_files.h"

namespace isobit {

// The file, or first part, that `tag` stands for: a quantization such as Q4_K_M, or a file's name. With no tag, the
// only one. Nothing if there is no tag and no GGUF file; any other lack of a single answer is an error.
std::optional<std::string> choose_gguf(ModelFiles& files, std::string_view tag);

// The part of that number, counted from 1, of a name such as x-00001-of-00003.gguf. Nothing for any other name.
std::optional<std::string> name_of_part(const std::string& name, int part);

}  // namespace isobit
