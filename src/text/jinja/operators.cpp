#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace isobit::jinja {
namespace {

void check_overflow(bool overflowed) { require(!overflowed, "an integer does not fit in 64 bits"); }

int64_t power(int64_t base, int64_t exponent) {
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) check_overflow(__builtin_mul_overflow(result, base, &result));
    if (exponent > 1) check_overflow(__builtin_mul_overflow(base, base, &base));
  }
  return result;
}

int64_t calculate_integers(std::string_view symbol, int64_t left, int64_t right) {
  if (symbol == "**") return power(left, right);
  if (symbol == "//" || symbol == "%") {
    check_overflow(left == std::numeric_limits<int64_t>::min() && right == -1);
    const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
    return symbol == "//" ? left / right - rounded_up : left % right + (rounded_up ? right : 0);
  }
  int64_t result = 0;
  check_overflow(symbol == "+"   ? __builtin_add_overflow(left, right, &result)
                 : symbol == "-" ? __builtin_sub_overflow(left, right, &result)
                                 : __builtin_mul_overflow(left, right, &result));
  return result;
}

double calculate_floats(std::string_view symbol, double left, double right) {
  if (symbol == "+") return left + right;
  if (symbol == "-") return left - right;
  if (symbol == "*") return left * right;
  if (symbol == "/") return left / right;
  if (symbol == "**") return std::pow(left, right);
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  if (symbol == "%") return std::copysign(remainder, right);
  return std::copysign(std::round((left - remainder) / right), left / right);
}

Value calculate_numbers(std::string_view symbol, const Value& left, const Value& right) {
  const bool divides = symbol == "/" || symbol == "//" || symbol == "%";
  const bool inverts = symbol == "**" && right.number() < 0;
  require((!divides || right.truthy()) && (!inverts || left.truthy()), "division by zero");
  if (left.is_integer() && right.is_integer() && symbol != "/" && !inverts) {
    return calculate_integers(symbol, left.integer(), right.integer());
  }
  return calculate_floats(symbol, left.number(), right.number());
}

template <typename Sequence>
Sequence repeated(const Sequence& sequence, int64_t count) {
  Sequence result;
  if (sequence.empty() || count <= 0) return result;
  check_text_size(std::min<size_t>(count, kMaxTextBytes + 1) * sequence.size() * sizeof(sequence[0]));
  for (; count > 0; --count) result.insert(result.end(), sequence.begin(), sequence.end());
  return result;
}

bool is_sequence(const Value& value) { return value.is_string() || value.list(); }

bool contains(const Value& container, const Value& member) {
  if (container.is_string()) return find(container.string(), member.string()) != std::string_view::npos;
  if (const Dict* dict = container.dict()) return dict->find(member) != nullptr;
  if (const List* list = container.list()) return std::ranges::find(list->items, member) != list->items.end();
  if (!container.is_undefined()) container.fail_expecting("something to look in");
  return false;
}

std::optional<Value> find_item(const Value& value, const Value& key) {
  if (const Dict* dict = value.dict()) {
    const Value* item = key.dict() || key.object() ? nullptr : dict->find(key);
    return item ? std::optional(*item) : std::nullopt;
  }
  if (!is_sequence(value) || !key.is_integer()) return std::nullopt;
  const int64_t length = value.length();
  const int64_t index = key.integer() + (key.integer() < 0 ? length : 0);
  if (index < 0 || index >= length) return std::nullopt;
  if (value.list()) return value.list()->items[index];
  const std::string_view text = value.string();
  return first_character(text.substr(byte_offset(text, index)));
}

Value find_attribute(const Value& value, const Value& name) {
  if (!name.is_string()) return {};
  return value.object() ? value.object()->attribute(name) : find_method(value, name);
}

}  // namespace

Value calculate(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "~" || (symbol == "+" && left.is_string() && right.is_string())) {
    std::string text = to_string(left);
    append_string(right, text);
    return text;
  }
  if (left.is_number() && right.is_number()) return calculate_numbers(symbol, left, right);
  if (symbol == "+" && left.list() && right.list() && left.list()->kind == right.list()->kind) {
    Values items = left.items();
    items.insert(items.end(), right.list()->items.begin(), right.list()->items.end());
    return {std::move(items), left.list()->kind};
  }
  if (symbol == "*" && left.is_integer() && is_sequence(right)) return calculate(symbol, right, left);
  if (symbol == "*" && is_sequence(left) && right.is_integer()) {
    if (left.is_string()) return repeated(left.string(), right.integer());
    return {repeated(left.list()->items, right.integer()), left.list()->kind};
  }
  if (symbol == "%" && left.is_string()) {
    const bool is_tuple = right.list() && right.list()->kind == ListKind::kTuple;
    return percent_format(left.string(), is_tuple ? right.items() : Values{right});
  }
  left.require_defined();
  right.require_defined();
  fail("cannot apply {} to {} and {}", symbol, left.type_name(), right.type_name());
}

bool holds(std::string_view relation, const Value& left, const Value& right) {
  if (relation == "==") return left == right;
  if (relation == "!=") return left != right;
  if (relation == "in") return contains(right, left);
  if (relation == "not in") return !contains(right, left);
  const std::partial_ordering order = compare(left, right);
  if (order == 0) return relation.ends_with('=');
  return relation.starts_with('<') ? order < 0 : order > 0;
}

Value get_attribute(const Value& value, const Value& name) {
  value.require_defined();
  const Value attribute = find_attribute(value, name);
  return attribute.is_undefined() ? find_item(value, name).value_or(attribute) : attribute;
}

Value get_item(const Value& value, const Value& key) {
  value.require_defined();
  const std::optional<Value> item = find_item(value, key);
  return item ? *item : find_attribute(value, key);
}

Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!is_sequence(value)) value.fail_expecting("a list or a string");
  const int64_t length = value.length();
  const int64_t stride = step.is_none() ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  require(stride != 0, "a slice's step cannot be zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = lowest + length;
  const auto resolve = [&](const Value& bound, int64_t otherwise) {
    if (bound.is_none()) return otherwise;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? length : 0), lowest, highest);
  };
  const int64_t first = resolve(start, stride > 0 ? lowest : highest);
  const int64_t end = resolve(stop, stride > 0 ? highest : lowest);

  if (value.is_string() && stride == 1) {
    const std::string_view rest = std::string_view(value.string()).substr(byte_offset(value.string(), first));
    return rest.substr(0, byte_offset(rest, end - first));
  }
  const Value whole = value.list() ? value : Value(value.items());
  Values picked;
  for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) picked.push_back(whole.list()->items[i]);
  return value.list() ? Value(std::move(picked), value.list()->kind) : join(picked, "");
}

}  // namespace isobit::jinja
