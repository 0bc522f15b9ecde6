// Jinja's tests: what follows `is`.
#include <unordered_map>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace isobit::jinja {
namespace {

bool is_iterable(const Value& value) {
  return value.is_string() || value.list() || value.dict() || value.is_undefined();
}

bool is_in_case(const Value& value, std::string (*wanted)(std::string_view)) {
  const std::string text = to_string(value);
  return wanted(text) == text && lower(text) != upper(text);
}

const std::unordered_map<std::string_view, bool (*)(const Value&)>& properties() {
  static const std::unordered_map<std::string_view, bool (*)(const Value&)> tests = {
      {"boolean", [](auto& value) { return value.is_bool(); }},
      {"callable", [](auto& value) { return value.type_name() == kFunctionType || value.is_undefined(); }},
      {"defined", [](auto& value) { return !value.is_undefined(); }},
      {"even", [](auto& value) { return calculate("%", value, 2) == 0; }},
      {"false", [](auto& value) { return value.is_same(false); }},
      {"float", [](auto& value) { return value.is_float(); }},
      {"integer", [](auto& value) { return value.is_integer() && !value.is_bool(); }},
      {"iterable", is_iterable},
      {"lower", [](auto& value) { return is_in_case(value, lower); }},
      {"mapping", [](auto& value) { return value.dict() != nullptr; }},
      {"none", [](auto& value) { return value.is_none(); }},
      {"number", [](auto& value) { return value.is_number(); }},
      {"odd", [](auto& value) { return calculate("%", value, 2) == 1; }},
      {"sequence",
       [](auto& value) { return value.list() ? value.list()->kind != ListKind::kGenerator : is_iterable(value); }},
      {"string", [](auto& value) { return value.is_string(); }},
      {"true", [](auto& value) { return value.is_same(true); }},
      {"undefined", [](auto& value) { return value.is_undefined(); }},
      {"upper", [](auto& value) { return is_in_case(value, upper); }},
  };
  return tests;
}

const std::unordered_map<std::string_view, std::string_view>& relations() {
  static const std::unordered_map<std::string_view, std::string_view> symbols = {
      {"==", "=="}, {"eq", "=="},         {"equalto", "=="}, {"!=", "!="}, {"ne", "!="}, {"<", "<"},
      {"lt", "<"},  {"lessthan", "<"},    {"<=", "<="},      {"le", "<="}, {">", ">"},   {">=", ">="},
      {"gt", ">"},  {"greaterthan", ">"}, {"ge", ">="},      {"in", "in"},
  };
  return symbols;
}

}  // namespace

bool apply_test(std::string_view name, const Value& value, const Arguments& arguments) {
  if (const auto property = properties().find(name); property != properties().end()) return property->second(value);
  const Value other = arguments.bind({"other"})[0];
  if (name == "sameas") return value.is_same(other);
  if (name == "divisibleby") return calculate("%", value, other) == 0;
  const auto relation = relations().find(name);
  require(relation != relations().end(), "the test '{}' is not supported", name);
  return holds(relation->second, value, other);
}

}  // namespace isobit::jinja
