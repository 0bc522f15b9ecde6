// Runs a parsed template, within the bounds of limits.h.
#pragma once

#include <string>

#include "text/jinja/syntax.h"
#include "text/jinja/value.h"

namespace isobit::jinja {

// Thread-safe. An Error names the line.
std::string render(const Block& program, const Dict& variables);

}  // namespace isobit::jinja
