#include "text/jinja/value.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/limits.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace isobit::jinja {
namespace {

class Function : public Object {
 public:
  using Body = std::function<Value(const Value&, const Arguments&)>;

  Function(Value self, Body body) : self_(std::move(self)), body_(std::move(body)) { extent_.add(self_); }

  std::string_view type_name() const override { return kFunctionType; }
  Value call(const Arguments& arguments) const override { return body_(self_, arguments); }
  Extent extent() const override { return extent_; }

 private:
  Value self_;
  Body body_;
  Extent extent_;
};

bool equal_dicts(const Dict& left, const Dict& right) {
  return left.entries().size() == right.entries().size() && std::ranges::all_of(left.entries(), [&](const auto& entry) {
           const Value* other = right.find(entry.first);
           return other && *other == entry.second;
         });
}

// Keys of different ranks are never equal.
int key_rank(const Value& key) {
  if (key.is_string()) return 0;
  if (key.is_number()) return std::isnan(key.number()) ? 1 : 2;
  if (key.list()) return 3;
  if (key.is_none()) return 4;
  if (key.is_undefined()) return 5;
  fail("a {} cannot be a key", key.type_name());
}

}  // namespace

void Extent::add(const Value& member) {
  const Extent other = member.extent();
  bytes += other.bytes + sizeof(Value);
  depth = std::max(depth, other.depth + 1);
  if (bytes > kMaxValueBytes) fail("a value is larger than {} MiB", kMaxValueBytes >> 20);
  if (depth > kMaxValueDepth) fail("a value is nested more than {} levels deep", kMaxValueDepth);
}

Value::Value(std::string text) {
  check_text_size(text.size());
  data_ = std::make_shared<const std::string>(std::move(text));
}

Value::Value(Values items, ListKind kind) {
  Extent extent;
  for (const Value& item : items) extent.add(item);
  data_ = std::make_shared<const List>(List{std::move(items), kind, extent});
}

Value::Value(Entries entries) : data_(std::make_shared<const Dict>(std::move(entries))) {}

Value Value::undefined(Value name) {
  name.data_ = Undefined{name.is_string() ? std::get<Text>(name.data_) : nullptr};
  return name;
}

int64_t Value::integer() const {
  if (!is_integer()) fail_expecting("an integer");
  return is_bool() ? std::get<bool>(data_) : std::get<int64_t>(data_);
}

double Value::number() const {
  if (!is_number()) fail_expecting("a number");
  return is_float() ? std::get<double>(data_) : static_cast<double>(integer());
}

const std::string& Value::string() const {
  if (!is_string()) fail_expecting("a string");
  return *std::get<Text>(data_);
}

bool Value::truthy() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !string().empty();
  if (list()) return list()->kind == ListKind::kGenerator || !list()->items.empty();
  return dict() ? !dict()->entries().empty() : object() != nullptr;
}

int64_t Value::length() const {
  if (is_string()) return count_characters(string());
  if (list()) return std::ssize(list()->items);
  if (dict()) return std::ssize(dict()->entries());
  if (!is_undefined()) fail_expecting("something with a length");
  return 0;
}

Values Value::items() const {
  if (list()) return list()->items;
  Values items;
  if (dict()) {
    for (const auto& [key, value] : dict()->entries()) items.push_back(key);
  } else if (is_string()) {
    Extent extent;
    for (std::string_view rest = string(); !rest.empty(); rest.remove_prefix(items.back().string().size())) {
      extent.add(items.emplace_back(first_character(rest)));
    }
  } else if (!is_undefined()) {
    fail_expecting("something iterable");
  }
  return items;
}

Extent Value::extent() const {
  if (is_string()) return {.bytes = sizeof(std::string) + string().size()};
  if (list()) return list()->extent;
  if (dict()) return dict()->extent();
  return object() ? object()->extent() : Extent();
}

std::string_view Value::type_name() const {
  if (is_undefined()) return "undefined";
  if (is_none()) return "None";
  if (is_number()) return is_bool() ? "bool" : is_float() ? "float" : "int";
  if (is_string()) return "str";
  if (list()) return list()->kind == ListKind::kTuple ? "tuple" : "list";
  return dict() ? "dict" : object()->type_name();
}

void Value::require_defined() const {
  if (!is_undefined()) return;
  if (const Text& name = std::get<Undefined>(data_).name) fail("'{:.100}' is undefined", *name);
  fail("a value is undefined");
}

void Value::fail_expecting(std::string_view expected) const {
  require_defined();
  fail("expected {}, not {}", expected, type_name());
}

bool Value::operator==(const Value& other) const {
  if (is_number() && other.is_number()) return compare(*this, other) == 0;
  if (data_.index() != other.data_.index()) return false;
  if (is_undefined() || is_same(other)) return true;
  if (is_string()) return string() == other.string();
  if (list()) return list()->kind == other.list()->kind && list()->items == other.list()->items;
  return dict() && equal_dicts(*dict(), *other.dict());
}

std::partial_ordering compare(const Value& left, const Value& right) {
  if (left.is_integer() && right.is_integer()) return left.integer() <=> right.integer();
  if (left.is_number() && right.is_number()) return left.number() <=> right.number();
  if (left.is_string() && right.is_string()) return left.string() <=> right.string();
  if (left.list() && right.list() && left.list()->kind == right.list()->kind) {
    const Values& ours = left.list()->items;
    const Values& theirs = right.list()->items;
    const auto [our, their] = std::mismatch(ours.begin(), ours.end(), theirs.begin(), theirs.end());
    return our == ours.end() || their == theirs.end() ? ours.size() <=> theirs.size() : compare(*our, *their);
  }
  left.require_defined();
  right.require_defined();
  fail("cannot order {} and {}", left.type_name(), right.type_name());
}

bool KeyOrder::operator()(const Value& left, const Value& right) const {
  if (key_rank(left) != key_rank(right)) return key_rank(left) < key_rank(right);
  return (left.is_string() || left.is_number() || left.list()) && compare(left, right) < 0;
}

Dict::Dict(Entries entries) {
  for (auto& [key, value] : entries) {
    extent_.add(key);
    extent_.add(value);
    const auto [place, is_new] = places_.try_emplace(key, entries_.size());
    if (is_new) entries_.emplace_back(std::move(key), Value());
    entries_[place->second].second = std::move(value);
  }
}

const Value* Dict::find(const Value& key) const {
  const auto place = places_.find(key);
  return place == places_.end() ? nullptr : &entries_[place->second].second;
}

Values Dict::pairs() const {
  Values pairs;
  for (const auto& [key, value] : entries_) pairs.emplace_back(Values{key, value}, ListKind::kTuple);
  return pairs;
}

Values Arguments::bind(std::initializer_list<std::string_view> parameters) const {
  require(positional.size() <= parameters.size(), "expected at most {} arguments, not {}", parameters.size(),
          positional.size());
  Values values = positional;
  values.resize(parameters.size());
  for (const auto& [name, value] : named) {
    const auto* parameter = std::ranges::find(parameters, name);
    require(parameter != parameters.end(), "unexpected argument '{}'", name);
    values[parameter - parameters.begin()] = value;
  }
  return values;
}

const Value* Arguments::find(std::string_view name) const {
  const auto found = std::ranges::find_if(named, [&](const auto& argument) { return argument.first == name; });
  return found == named.end() ? nullptr : &found->second;
}

Value Object::call(const Arguments& /*arguments*/) const { fail("a {} cannot be called", type_name()); }

Value make_function(Value self, Function::Body body) {
  return {std::make_shared<Function>(std::move(self), std::move(body))};
}

}  // namespace isobit::jinja
