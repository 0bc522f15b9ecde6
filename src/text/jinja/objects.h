// The objects that the evaluator makes.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include "text/jinja/value.h"

namespace isobit::jinja {

// What namespace() returns, and what holds the variables of a scope. Either has few names.
class Namespace : public Object {
 public:
  std::string_view type_name() const override { return "namespace"; }

  Value attribute(const Value& name) const override {
    const Value* value = find(name);
    return value ? *value : Value::undefined(name);
  }

  const Value* find(const Value& name) const;
  void set(const Value& name, Value value);
  void clear() { entries_.clear(); }

 private:
  Entries entries_;
};

// The variable `loop`.
class Loop : public Object {
 public:
  // `items` is a list.
  explicit Loop(Value items) : items_(std::move(items)) {}

  std::string_view type_name() const override { return "loop"; }
  Value attribute(const Value& name) const override;
  Extent extent() const override { return items_.extent(); }

  // The next item, or null after the last.
  const Value* advance();

 private:
  Value items_;
  int64_t index_ = -1;
};

}  // namespace isobit::jinja
