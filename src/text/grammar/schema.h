// Closes the gaps between what a JSON schema means and how xgrammar reads it.
#pragma once

#include "base/json.h"
#include "text/grammar/supervision.h"

namespace isobit {

constexpr size_t kMaxRegexBytes = 16 << 10;

struct SchemaUse {
  Unenforceable unenforceable;
  // Strings have no quotes, as in XML calls. With a length or a format, xgrammar lets one run past its closing tag.
  bool bare_strings = false;
};

// Spells out what xgrammar would not infer, and finds the keywords that it would ignore without a word.
void prepare_schema(Json& schema, SchemaUse use);

}  // namespace isobit
