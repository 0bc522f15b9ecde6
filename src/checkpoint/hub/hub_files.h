#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "checkpoint/model_files.h"

namespace isobit {

// Whether the text has the form "OWNER/NAME" or "NAME".
bool is_hub_name(std::string_view text);

// Fixes the commit at once, so that every file comes from the same one.
std::unique_ptr<ModelFiles> open_hub_files(const std::string& model, const std::string& revision);

}  // namespace isobit
