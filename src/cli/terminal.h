// What the commands print. Results go to stdout, and everything else to stderr.
#pragma once

#include <string>
#include <string_view>

#include "engine/engine.h"

namespace isobit {

// Spells out the control characters, other than newline and tab, that a terminal would act on.
std::string printable(std::string_view utf8);

// One line on stderr: "label: message".
void report(std::string_view label, std::string_view message);

// The start-up lines.
void report_engine(const EngineInfo& info);

}  // namespace isobit
