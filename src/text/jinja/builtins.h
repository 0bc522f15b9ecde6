// What a template can call: Jinja's filters, tests and globals as transformers sets them up, and Python's methods.
#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace isobit::jinja {

using Builtin = Value (*)(const Value& self, const Arguments& arguments);

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& value, const Arguments& arguments);

// Undefined if there is none.
Value find_method(const Value& self, const Value& name);
Value find_global(const Value& name);

// Null if there is none.
Builtin find_string_method(std::string_view name);

Value join(const Values& items, std::string_view separator);

// What dict() and namespace() make of their arguments.
Entries to_entries(const Arguments& arguments);

}  // namespace isobit::jinja
