// Closes the gaps between what a JSON schema means and how xgrammar reads it.
#pragma once

#include <string>
#include <string_view>

#include "text/grammar/supervision.h"

namespace isobit {

// Spells out what xgrammar would not infer, and finds the keywords that it would ignore without a word.
std::string prepare_schema(std::string_view schema, Unenforceable unenforceable);

}  // namespace isobit
