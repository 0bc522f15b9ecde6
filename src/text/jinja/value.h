// A template's values, which behave as Python's do. As in Jinja's immutable sandbox, only a namespace can change, so
// copies share their contents. A container knows its depth and full size, which bounds every walk over it.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace isobit::jinja {

class Value;
class Dict;
class Object;
struct List;

using Values = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;

enum class ListKind { kList, kTuple, kGenerator };

struct Extent {
  size_t bytes = 0;
  int depth = 0;

  // Counts in a member, and refuses to pass the limits.
  void add(const Value& member);
};

class Value {
 public:
  // Undefined, as a missing variable is.
  Value() = default;
  Value(std::nullptr_t) : data_(nullptr) {}
  Value(bool value) : data_(value) {}
  Value(int64_t value) : data_(value) {}
  Value(int value) : data_(int64_t{value}) {}
  Value(double value) : data_(value) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(Values items, ListKind kind = ListKind::kList);
  Value(Entries entries);
  Value(std::shared_ptr<Object> object) : data_(std::move(object)) {}

  // `name` is what was looked up, for the error if the value is used.
  static Value undefined(Value name);

  bool is_undefined() const { return std::holds_alternative<Undefined>(data_); }
  bool is_none() const { return std::holds_alternative<std::nullptr_t>(data_); }
  bool is_bool() const { return std::holds_alternative<bool>(data_); }
  bool is_integer() const { return std::holds_alternative<int64_t>(data_) || is_bool(); }
  bool is_float() const { return std::holds_alternative<double>(data_); }
  bool is_number() const { return is_integer() || is_float(); }
  bool is_string() const { return std::holds_alternative<Text>(data_); }

  // Null if the value is of another type.
  const List* list() const { return pointer<const List>(); }
  const Dict* dict() const { return pointer<const Dict>(); }
  Object* object() const { return pointer<Object>(); }

  // An Error if the value is of another type.
  int64_t integer() const;
  double number() const;
  const std::string& string() const;

  bool truthy() const;
  int64_t length() const;
  // What a loop visits.
  Values items() const;

  Extent extent() const;
  std::string_view type_name() const;
  void require_defined() const;
  [[noreturn]] void fail_expecting(std::string_view expected) const;

  // Python's `is`.
  bool is_same(const Value& other) const { return data_ == other.data_; }
  bool operator==(const Value& other) const;

 private:
  using Text = std::shared_ptr<const std::string>;

  struct Undefined {
    Text name;
    bool operator==(const Undefined&) const = default;
  };

  template <typename T>
  T* pointer() const {
    const auto* held = std::get_if<std::shared_ptr<T>>(&data_);
    return held ? held->get() : nullptr;
  }

  std::variant<Undefined, std::nullptr_t, bool, int64_t, double, Text, std::shared_ptr<const List>,
               std::shared_ptr<const Dict>, std::shared_ptr<Object>>
      data_;
};

// An Error if Python could not order the two.
std::partial_ordering compare(const Value& left, const Value& right);

// Orders values of any type, for use as keys.
struct KeyOrder {
  bool operator()(const Value& left, const Value& right) const;
};

struct List {
  Values items;
  ListKind kind;
  Extent extent;
};

class Dict {
 public:
  // A repeated key keeps its first place and its last value.
  explicit Dict(Entries entries);

  const Entries& entries() const { return entries_; }
  const Value* find(const Value& key) const;
  // Each entry as a tuple.
  Values pairs() const;
  Extent extent() const { return extent_; }

 private:
  Entries entries_;
  std::map<Value, size_t, KeyOrder> places_;
  Extent extent_;
};

struct Arguments {
  Values positional;
  std::vector<std::pair<std::string_view, Value>> named;

  // One value for each parameter, undefined where none was given.
  Values bind(std::initializer_list<std::string_view> parameters) const;
  const Value* find(std::string_view name) const;
};

// A function, a namespace or a loop's state.
class Object {
 public:
  virtual ~Object() = default;
  virtual std::string_view type_name() const = 0;
  virtual Value attribute(const Value& name) const { return Value::undefined(name); }
  virtual Value call(const Arguments& arguments) const;
  virtual Extent extent() const { return {}; }
};

constexpr std::string_view kFunctionType = "function";

// A function that keeps `self` alive and is given it on each call.
Value make_function(Value self, std::function<Value(const Value& self, const Arguments&)> body);

}  // namespace isobit::jinja
