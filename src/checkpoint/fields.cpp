#include "checkpoint/fields.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"

namespace isobit {
namespace {

bool is_number_in(const Json& value, double low, double high) {
  return value.is_number() && value.get<double>() >= low && value.get<double>() <= high;
}

}  // namespace

Fields::Fields(const Json& object, std::string where) : object_(&object), where_(std::move(where)) {
  require(object.is_object(), "{} must hold a JSON object, not a JSON {}", where_, object.type_name());
}

bool Fields::is_null(const char* key) const { return object_->contains(key) && !has(key); }

std::vector<std::string> Fields::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_->items()) keys.push_back(item.key());
  return keys;
}

Fields Fields::object(const char* key) const {
  static const Json kEmpty = Json::object();
  const Json* value = find(key);
  if (value == nullptr) return {kEmpty, where_};
  expect(value->is_object(), key, *value, "an object");
  return {*value, where_};
}

std::optional<bool> Fields::flag(const char* key) const {
  const Json* value = find(key);
  if (value == nullptr) return std::nullopt;
  expect(value->is_boolean(), key, *value, "true or false");
  return value->get<bool>();
}

std::optional<std::string> Fields::text(const char* key) const {
  const Json* value = find(key);
  if (value == nullptr) return std::nullopt;
  expect(value->is_string(), key, *value, "a string");
  return value->get<std::string>();
}

std::optional<int> Fields::integer(const char* key, int low, int high) const {
  const Json* value = find(key);
  if (value == nullptr) return std::nullopt;
  return to_integer(key, *value, low, high);
}

std::optional<double> Fields::number(const char* key, double low, double high) const {
  const Json* value = find(key);
  if (value == nullptr) return std::nullopt;
  expect(is_number_in(*value, low, high), key, *value, fmt::format("a number from {:g} to {:g}", low, high));
  return value->get<double>();
}

std::vector<std::string> Fields::texts(const char* key) const {
  std::vector<std::string> texts;
  for (const Json* value : list(key)) {
    expect(value->is_string(), key, *value, "a list of strings");
    texts.push_back(value->get<std::string>());
  }
  return texts;
}

std::vector<int32_t> Fields::integers(const char* key) const {
  using Limits = std::numeric_limits<int32_t>;
  std::vector<int32_t> integers;
  for (const Json* value : list(key)) integers.push_back(to_integer(key, *value, Limits::min(), Limits::max()));
  return integers;
}

const Json* Fields::find(const char* key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

std::vector<const Json*> Fields::list(const char* key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {value};
  std::vector<const Json*> items;
  for (const Json& item : *value) items.push_back(&item);
  return items;
}

int Fields::to_integer(const char* key, const Json& value, int low, int high) const {
  const bool whole = is_number_in(value, low, high) && std::trunc(value.get<double>()) == value.get<double>();
  expect(whole, key, value, fmt::format("a whole number from {} to {}", low, high));
  return value.get<int>();
}

void Fields::expect(bool holds, const char* key, const Json& value, std::string_view expected) const {
  if (!holds) fail("{}: {} must be {}, not {:.60}", where_, key, expected, value.dump());
}

}  // namespace isobit
