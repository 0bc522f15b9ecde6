// Python's operators, and Jinja's look-ups.
#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace isobit::jinja {

// One of + - * / // % ** ~
Value calculate(std::string_view symbol, const Value& left, const Value& right);

// One of == != < <= > >= in, or "not in".
bool holds(std::string_view relation, const Value& left, const Value& right);

// value.name prefers a method to an item of that name, and value[key] the reverse.
Value get_attribute(const Value& value, const Value& name);
Value get_item(const Value& value, const Value& key);

// A bound may be None.
Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step);

}  // namespace isobit::jinja
