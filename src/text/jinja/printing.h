// Values as text, in each of the ways Python writes them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace isobit::jinja {

// str(), with an undefined value as nothing.
std::string to_string(const Value& value);
void append_string(const Value& value, std::string& text);

// The options of json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string to_json(const Value& value, const JsonStyle& style);

// The % operator, for %s, %r, %d, %f and %.Nf.
std::string percent_format(std::string_view format, const Values& values);

// str.format, for {}, {0} and {name}.
std::string brace_format(std::string_view format, const Arguments& arguments);

}  // namespace isobit::jinja
