#include "text/jinja/objects.h"

#include "base/error.h"

namespace isobit::jinja {

const Value* Namespace::find(const Value& name) const {
  for (const auto& [key, value] : entries_) {
    if (key.string() == name.string()) return &value;
  }
  return nullptr;
}

void Namespace::set(const Value& name, Value value) {
  constexpr size_t kMaxNames = 4096;
  if (const Value* held = find(name)) {
    *const_cast<Value*>(held) = std::move(value);
    return;
  }
  require(entries_.size() < kMaxNames, "there are more than {} variables", kMaxNames);
  entries_.emplace_back(name, std::move(value));
}

const Value* Loop::advance() { return index_ + 1 < items_.length() ? &items_.list()->items[++index_] : nullptr; }

Value Loop::attribute(const Value& name) const {
  const std::string& text = name.string();
  const Values& items = items_.list()->items;
  const int64_t remaining = std::ssize(items) - index_ - 1;
  if (text == "index0") return index_;
  if (text == "index") return index_ + 1;
  if (text == "first") return index_ == 0;
  if (text == "last") return remaining == 0;
  if (text == "length") return std::ssize(items);
  if (text == "revindex0") return remaining;
  if (text == "revindex") return remaining + 1;
  if (text == "depth0") return 0;
  if (text == "depth") return 1;
  if (text == "previtem" && index_ > 0) return items[index_ - 1];
  if (text == "nextitem" && remaining > 0) return items[index_ + 1];
  if (text != "cycle") return Value::undefined(name);
  return make_function(index_, [](const Value& index, const Arguments& arguments) {
    require(!arguments.positional.empty(), "loop.cycle has nothing to cycle through");
    return arguments.positional[index.integer() % arguments.positional.size()];
  });
}

}  // namespace isobit::jinja
