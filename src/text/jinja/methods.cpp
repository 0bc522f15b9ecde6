#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace isobit::jinja {
namespace {

using Methods = std::unordered_map<std::string_view, Builtin>;

constexpr size_t kAbsent = std::string_view::npos;

bool is_given(const Value& argument) { return !argument.is_undefined() && !argument.is_none(); }

Value to_list(const std::vector<std::string_view>& parts) {
  Values items;
  Extent extent;
  for (const std::string_view part : parts) extent.add(items.emplace_back(part));
  return items;
}

template <bool kStart, bool kEnd>
Value strip_method(const Value& self, const Arguments& arguments) {
  const Value characters = arguments.bind({"chars"})[0];
  const auto drops = [&](char32_t code) {
    if (!is_given(characters)) return is_python_space(code);
    std::string character;
    append_utf8(code, character);
    return find(characters.string(), character) != kAbsent;
  };
  const std::string_view text = kStart ? trim_start(self.string(), drops) : self.string();
  return kEnd ? trim_end(text, drops) : text;
}

template <auto kSplit>
Value split_method(const Value& self, const Arguments& arguments) {
  const Values given = arguments.bind({"sep", "maxsplit"});
  require(given[0] != "", "the separator is empty");
  const std::string separator = is_given(given[0]) ? given[0].string() : "";
  return to_list(kSplit(self.string(), separator, is_given(given[1]) ? given[1].integer() : -1));
}

template <bool kAtStart>
Value affix_method(const Value& self, const Arguments& arguments) {
  const Value affix = arguments.bind({"affix"})[0];
  return std::ranges::any_of(affix.list() ? affix.items() : Values{affix}, [&](const Value& option) {
    return kAtStart ? self.string().starts_with(option.string()) : self.string().ends_with(option.string());
  });
}

template <bool kAtStart>
Value remove_affix_method(const Value& self, const Arguments& arguments) {
  if (!affix_method<kAtStart>(self, arguments).truthy()) return self;
  const size_t length = arguments.bind({"affix"})[0].string().size();
  return self.string().substr(kAtStart ? length : 0, self.string().size() - length);
}

template <bool kFromStart>
Value find_text_method(const Value& self, const Arguments& arguments) {
  const Value part = arguments.bind({"sub"})[0];
  const std::string_view text = self.string();
  const size_t at = kFromStart ? find(text, part.string()) : text.rfind(part.string());
  return at == kAbsent ? -1 : count_characters(text.substr(0, at));
}

Value count_text_method(const Value& self, const Arguments& arguments) {
  const Value part = arguments.bind({"sub"})[0];
  return part == "" ? self.length() + 1 : std::ssize(split(self.string(), part.string(), -1)) - 1;
}

Value replace_method(const Value& self, const Arguments& arguments) {
  const Values given = arguments.bind({"old", "new", "count"});
  return replace(self.string(), given[0].string(), given[1].string(), is_given(given[2]) ? given[2].integer() : -1);
}

Value join_method(const Value& self, const Arguments& arguments) {
  const Values items = arguments.bind({"iterable"})[0].items();
  for (const Value& item : items) {
    if (!item.is_string()) item.fail_expecting("a string");
  }
  return join(items, self.string());
}

template <std::string (*kChange)(std::string_view)>
Value case_method(const Value& self, const Arguments& /*arguments*/) {
  return kChange(self.string());
}

Value is_digit_method(const Value& self, const Arguments& /*arguments*/) {
  return self.truthy() && self.string().find_first_not_of("0123456789") == kAbsent;
}

const Methods& string_methods() {
  static const Methods methods = {
      {"capitalize", case_method<capitalize>},
      {"count", count_text_method},
      {"endswith", affix_method<false>},
      {"find", find_text_method<true>},
      {"format", [](auto& self, auto& arguments) -> Value { return brace_format(self.string(), arguments); }},
      {"isdigit", is_digit_method},
      {"isspace", [](auto& self, auto&) -> Value { return self.truthy() && strip(self.string()).empty(); }},
      {"join", join_method},
      {"lower", case_method<lower>},
      {"lstrip", strip_method<true, false>},
      {"removeprefix", remove_affix_method<true>},
      {"removesuffix", remove_affix_method<false>},
      {"replace", replace_method},
      {"rfind", find_text_method<false>},
      {"rsplit", split_method<split_from_end>},
      {"rstrip", strip_method<false, true>},
      {"split", split_method<split>},
      {"splitlines",
       [](auto& self, auto& arguments) {
         arguments.bind({});
         return to_list(split_lines(self.string()));
       }},
      {"startswith", affix_method<true>},
      {"strip", strip_method<true, true>},
      {"title", [](auto& self, auto&) -> Value { return title(self.string(), is_uncased); }},
      {"upper", case_method<upper>},
  };
  return methods;
}

Value get_method(const Value& self, const Arguments& arguments) {
  const Values given = arguments.bind({"key", "default"});
  if (const Value* item = self.dict()->find(given[0])) return *item;
  return arguments.positional.size() > 1 ? given[1] : nullptr;
}

Value values_method(const Value& self, const Arguments& /*arguments*/) {
  Values values;
  for (const auto& [key, value] : self.dict()->entries()) values.push_back(value);
  return values;
}

const Methods& dict_methods() {
  static const Methods methods = {
      {"copy", [](auto& self, auto&) { return self; }},
      {"get", get_method},
      {"items", [](auto& self, auto&) -> Value { return self.dict()->pairs(); }},
      {"keys", [](auto& self, auto&) -> Value { return self.items(); }},
      {"values", values_method},
  };
  return methods;
}

Value count_items_method(const Value& self, const Arguments& arguments) {
  return std::ranges::count(self.list()->items, arguments.bind({"value"})[0]);
}

Value index_method(const Value& self, const Arguments& arguments) {
  const Values& items = self.list()->items;
  const auto found = std::ranges::find(items, arguments.bind({"value"})[0]);
  require(found != items.end(), "the value is not in the list");
  return found - items.begin();
}

const Methods& list_methods() {
  static const Methods methods = {{"count", count_items_method}, {"index", index_method}};
  return methods;
}

Builtin find_in(const Methods& methods, std::string_view name) {
  const auto found = methods.find(name);
  return found == methods.end() ? nullptr : found->second;
}

}  // namespace

Builtin find_string_method(std::string_view name) { return find_in(string_methods(), name); }

Value find_method(const Value& self, const Value& name) {
  const Builtin method = self.is_string() ? find_string_method(name.string())
                         : self.dict()    ? find_in(dict_methods(), name.string())
                         : self.list()    ? find_in(list_methods(), name.string())
                                          : nullptr;
  return method ? make_function(self, method) : Value::undefined(name);
}

Value join(const Values& items, std::string_view separator) {
  std::string text;
  for (const Value& item : items) {
    if (&item != &items.front()) text += separator;
    append_string(item, text);
    check_text_size(text.size());
  }
  return text;
}

}  // namespace isobit::jinja
