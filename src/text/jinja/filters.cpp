#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace isobit::jinja {
namespace {

Value or_default(const Value& given, const Value& otherwise) { return given.is_undefined() ? otherwise : given; }
Value generator(Values items) { return {std::move(items), ListKind::kGenerator}; }

template <typename Number>
std::optional<Number> parse(std::string_view text) {
  text = strip(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

// Text.

Value call_string_method(std::string_view name, const Value& value, const Arguments& arguments) {
  return find_string_method(name)(value.is_string() ? value : to_string(value), arguments);
}

Value replace_filter(const Value& value, const Arguments& arguments) {
  const Values given = arguments.bind({"old", "new", "count"});
  return call_string_method("replace", value, {{to_string(given[0]), to_string(given[1]), given[2]}});
}

Value title_filter(const Value& value, const Arguments& /*arguments*/) {
  return title(to_string(value), [](char32_t code) {
    return is_python_space(code) || std::u32string_view(U"-({[<").find(code) != std::u32string_view::npos;
  });
}

Value escape(const Value& value, const Arguments& /*arguments*/) {
  std::string text = to_string(value);
  for (const std::string_view rule : {"&&amp;", "<&lt;", ">&gt;", "\"&#34;", "'&#39;"}) {
    text = replace(text, rule.substr(0, 1), rule.substr(1));
  }
  return text;
}

std::string indentation(const Value& width) {
  return (width.is_string() ? width : calculate("*", " ", width)).string();
}

Value indent(const Value& value, const Arguments& arguments) {
  const Values given = arguments.bind({"width", "first", "blank"});
  const std::string margin = indentation(or_default(given[0], 4));
  const std::string source = value.string() + '\n';
  std::string text = given[1].truthy() ? margin : "";
  const std::vector<std::string_view> lines = split_lines(source);
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) text += '\n';
    if (i > 0 && (given[2].truthy() || !lines[i].empty())) text += margin;
    text += lines[i];
    check_text_size(text.size());
  }
  return text;
}

Value tojson(const Value& value, const Arguments& arguments) {
  const Values given = arguments.bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ensure_ascii = given[0].truthy(), .sort_keys = given[3].truthy()};
  if (!or_default(given[1], nullptr).is_none()) {
    style.indent = indentation(given[1]);
    style.item_separator = ',';
  }
  if (given[2].truthy()) {
    style.item_separator = get_item(given[2], 0).string();
    style.key_separator = get_item(given[2], 1).string();
  }
  return to_json(value, style);
}

// Numbers.

std::optional<double> to_number(const Value& value) {
  value.require_defined();
  if (value.is_number()) return value.number();
  return value.is_string() ? parse<double>(value.string()) : std::nullopt;
}

Value float_filter(const Value& value, const Arguments& arguments) {
  const std::optional<double> number = to_number(value);
  return number ? *number : or_default(arguments.bind({"default"})[0], 0.0);
}

Value int_filter(const Value& value, const Arguments& arguments) {
  Value otherwise = or_default(arguments.bind({"default"})[0], 0);
  if (value.is_integer()) return value.integer();
  if (const auto exact = value.is_string() ? parse<int64_t>(value.string()) : std::nullopt) return *exact;
  const std::optional<double> number = to_number(value);
  if (!number || !std::isfinite(*number)) return otherwise;
  require(std::abs(*number) < 0x1p63, "an integer does not fit in 64 bits");
  return static_cast<int64_t>(*number);
}

Value abs_filter(const Value& value, const Arguments& /*arguments*/) {
  return value.is_float() ? std::abs(value.number()) : calculate("*", value, value.integer() < 0 ? -1 : 1);
}

Value round_filter(const Value& value, const Arguments& arguments) {
  const Values given = arguments.bind({"precision", "method"});
  const int64_t places = or_default(given[0], 0).integer();
  require(places >= 0 && places <= 100, "rounding to {} places is not supported", places);
  const double scale = std::pow(10.0, places);
  if (given[1] == "floor") return std::floor(value.number() * scale) / scale;
  if (given[1] == "ceil") return std::ceil(value.number() * scale) / scale;
  return value.is_integer() ? value.integer() : Value(*parse<double>(fmt::format("{:.{}f}", value.number(), places)));
}

// Collections.

// Follows a path such as "function.name". No path gives the item itself.
Value pick(Value item, const Value& path) {
  if (!path.is_string()) return path.is_integer() ? get_item(item, path) : item;
  for (const std::string_view part : split(path.string(), ".", -1)) {
    const std::optional<int64_t> index = parse<int64_t>(part);
    item = get_item(item, index ? Value(*index) : Value(part));
  }
  return item;
}

Values pick_all(const Value& value, const Value& path) {
  Values items = value.items();
  for (Value& item : items) item = pick(item, path);
  return items;
}

// Each item after the key that it is compared by.
Entries with_keys(const Values& items, const Value& path, const Value& case_sensitive) {
  Entries keyed;
  for (const Value& item : items) {
    const Value key = pick(item, path);
    keyed.emplace_back(key.is_string() && !case_sensitive.truthy() ? lower(key.string()) : key, item);
  }
  return keyed;
}

Values sorted(Entries keyed, bool reverse) {
  std::ranges::stable_sort(keyed, [&](const auto& left, const auto& right) {
    return left.first != right.first && holds(reverse ? ">" : "<", left.first, right.first);
  });
  Values items;
  for (auto& [key, item] : keyed) items.push_back(std::move(item));
  return items;
}

Value sort(const Value& value, const Arguments& arguments) {
  const Values given = arguments.bind({"reverse", "case_sensitive", "attribute"});
  return sorted(with_keys(value.items(), given[2], given[1]), given[0].truthy());
}

Values pairs(const Value& value) {
  if (!value.dict()) value.fail_expecting("a mapping");
  return value.dict()->pairs();
}

Value dictsort(const Value& value, const Arguments& arguments) {
  const Values given = arguments.bind({"case_sensitive", "by", "reverse"});
  return sorted(with_keys(pairs(value), given[1] == "value" ? 1 : 0, given[0]), given[2].truthy());
}

template <bool kLargest>
Value extreme(const Value& value, const Arguments& arguments) {
  const Values given = arguments.bind({"case_sensitive", "attribute"});
  const Values items = sorted(with_keys(value.items(), given[1], given[0]), kLargest);
  return items.empty() ? Value() : items.front();
}

Value unique(const Value& value, const Arguments& arguments) {
  const Values given = arguments.bind({"case_sensitive", "attribute"});
  std::set<Value, KeyOrder> seen;
  Values items;
  for (const auto& [key, item] : with_keys(value.items(), given[1], given[0])) {
    if (seen.insert(key).second) items.push_back(item);
  }
  return generator(std::move(items));
}

template <int kIndex>
Value item_at(const Value& value, const Arguments& /*arguments*/) {
  return get_item(value.list() || value.is_string() ? value : Value(value.items()), kIndex);
}

Value reverse(const Value& value, const Arguments& /*arguments*/) {
  Values items = value.items();
  std::ranges::reverse(items);
  return value.is_string() ? join(items, "") : generator(std::move(items));
}

Value join_filter(const Value& value, const Arguments& arguments) {
  const Values given = arguments.bind({"d", "attribute"});
  return join(pick_all(value, given[1]), to_string(given[0]));
}

Value sum(const Value& value, const Arguments& arguments) {
  const Values given = arguments.bind({"attribute", "start"});
  Value total = or_default(given[1], 0);
  for (const Value& item : pick_all(value, given[0])) total = calculate("+", total, item);
  return total;
}

// Takes off the first argument, which names a filter, a test or an attribute.
Value shift(Arguments& arguments) {
  require(!arguments.positional.empty(), "a filter lacks its first argument");
  Value first = arguments.positional.front();
  arguments.positional.erase(arguments.positional.begin());
  return first;
}

Value map(const Value& value, const Arguments& arguments) {
  Values items = value.truthy() ? value.items() : Values();
  if (arguments.positional.empty() && arguments.find("attribute")) {
    const Values given = arguments.bind({"attribute", "default"});
    for (Value& item : items) item = or_default(pick(item, given[0]), given[1].is_none() ? Value() : given[1]);
  } else {
    Arguments rest = arguments;
    const Value filter = shift(rest);
    Extent extent;
    for (Value& item : items) extent.add(item = apply_filter(filter.string(), item, rest));
  }
  return generator(std::move(items));
}

template <bool kByAttribute, bool kKeepsPassing>
Value select(const Value& value, const Arguments& arguments) {
  Arguments rest = arguments;
  const Value path = kByAttribute ? shift(rest) : Value();
  const Value test = rest.positional.empty() ? Value() : shift(rest);
  Values items = value.truthy() ? value.items() : Values();
  std::erase_if(items, [&](const Value& item) {
    const Value tested = pick(item, path);
    return (test.is_undefined() ? tested.truthy() : apply_test(test.string(), tested, rest)) != kKeepsPassing;
  });
  return generator(std::move(items));
}

Value default_filter(const Value& value, const Arguments& arguments) {
  const Values given = arguments.bind({"default_value", "boolean"});
  return value.is_undefined() || (given[1].truthy() && !value.truthy()) ? or_default(given[0], "") : value;
}

Value length(const Value& value, const Arguments& /*arguments*/) { return value.length(); }

Value string(const Value& value, const Arguments& /*arguments*/) {
  return value.is_string() ? value : to_string(value);
}

const std::unordered_map<std::string_view, Builtin>& filters() {
  static const std::unordered_map<std::string_view, Builtin> table = {
      {"abs", abs_filter},
      {"capitalize", [](auto& value, auto& arguments) { return call_string_method("capitalize", value, arguments); }},
      {"count", length},
      {"d", default_filter},
      {"default", default_filter},
      {"dictsort", dictsort},
      {"e", escape},
      {"escape", escape},
      {"first", item_at<0>},
      {"float", float_filter},
      {"format", [](auto& value, auto& given) -> Value { return percent_format(to_string(value), given.positional); }},
      {"indent", indent},
      {"int", int_filter},
      {"items", [](auto& value, auto&) { return generator(value.is_undefined() ? Values() : pairs(value)); }},
      {"join", join_filter},
      {"last", item_at<-1>},
      {"length", length},
      {"list", [](auto& value, auto&) -> Value { return value.items(); }},
      {"lower", [](auto& value, auto& arguments) { return call_string_method("lower", value, arguments); }},
      {"map", map},
      {"max", extreme<true>},
      {"min", extreme<false>},
      {"reject", select<false, false>},
      {"rejectattr", select<true, false>},
      {"replace", replace_filter},
      {"reverse", reverse},
      {"round", round_filter},
      {"safe", string},
      {"select", select<false, true>},
      {"selectattr", select<true, true>},
      {"sort", sort},
      {"string", string},
      {"sum", sum},
      {"title", title_filter},
      {"tojson", tojson},
      {"trim", [](auto& value, auto& arguments) { return call_string_method("strip", value, arguments); }},
      {"unique", unique},
      {"upper", [](auto& value, auto& arguments) { return call_string_method("upper", value, arguments); }},
  };
  return table;
}

}  // namespace

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments) {
  const auto filter = filters().find(name);
  require(filter != filters().end(), "the filter '{}' is not supported", name);
  return filter->second(value, arguments);
}

}  // namespace isobit::jinja
