#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace isobit::jinja {

// An Error names the line.
Block parse(std::string_view source);

}  // namespace isobit::jinja
