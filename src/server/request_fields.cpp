#include "server/request_fields.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <type_traits>
#include <utility>

#include "base/error.h"

namespace isobit {
namespace {

void expect(bool holds, std::string_view name, std::string_view expected, const Json& value) {
  if (holds) return;
  const bool is_short = value.is_number() || value.is_boolean() || value.is_null();
  fail("{} must be {}, not {}", name, expected, is_short ? value.dump() : fmt::format("a JSON {}", value.type_name()));
}

template <typename T>
bool holds_integer(const Json& value) {
  if (value.is_number_unsigned()) return std::in_range<T>(value.get<uint64_t>());
  if (value.is_number_integer()) return std::in_range<T>(value.get<int64_t>());
  if (!value.is_number()) return false;
  const auto number = value.get<double>();  // some languages write 16 as 16.0
  return number == std::trunc(number) && std::abs(number) < static_cast<double>(std::numeric_limits<T>::max());
}

}  // namespace

template <typename T>
T read_as(const Json& value, std::string_view name) {
  if constexpr (std::is_same_v<T, bool>) {
    expect(value.is_boolean(), name, "true or false", value);
    return value.get<T>();
  } else if constexpr (std::is_integral_v<T>) {
    expect(holds_integer<T>(value), name, sizeof(T) == 4 ? "a 32-bit integer" : "a 64-bit integer", value);
    return value.get<T>();
  } else if constexpr (std::is_floating_point_v<T>) {
    expect(value.is_number(), name, "a number", value);
    expect(std::abs(value.get<double>()) <= std::numeric_limits<T>::max(), name, "within float32's range", value);
    return value.get<T>();
  } else if constexpr (std::is_same_v<T, std::string>) {
    expect(value.is_string(), name, "a string", value);
    return value.get<T>();
  } else {
    expect(value.is_array(), name, "a list", value);
    const std::string item_name = fmt::format("each item of {}", name);
    T items;
    items.reserve(value.size());
    for (const Json& item : value) items.push_back(read_as<typename T::value_type>(item, item_name));
    return items;
  }
}

template bool read_as(const Json&, std::string_view);
template int read_as(const Json&, std::string_view);
template int64_t read_as(const Json&, std::string_view);
template float read_as(const Json&, std::string_view);
template std::string read_as(const Json&, std::string_view);
template std::vector<int> read_as(const Json&, std::string_view);
template std::vector<std::string> read_as(const Json&, std::string_view);

RequestFields::RequestFields(const Json& object, std::string name) : object_(object), name_(std::move(name)) {
  expect(object.is_object(), name_.empty() ? "the request's body" : name_, "a JSON object", object);
}

const Json* RequestFields::find(std::string_view key) const {
  const auto found = object_.find(key);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

const Json& RequestFields::at(std::string_view key) const {
  const Json* value = find(key);
  if (!value) fail("{} is required", name_of(key));
  return *value;
}

RequestFields RequestFields::object(std::string_view key) const {
  static const Json kEmpty = Json::object();
  const Json* value = find(key);
  return RequestFields(value ? *value : kEmpty, name_of(key));
}

std::vector<RequestFields> RequestFields::objects(std::string_view key) const {
  std::vector<RequestFields> items;
  const Json* list = find(key);
  if (!list) return items;
  const std::string name = name_of(key);
  expect(list->is_array(), name, "a list", *list);
  for (const Json& item : *list) items.emplace_back(item, fmt::format("{}[{}]", name, items.size()));
  return items;
}

std::string RequestFields::name_of(std::string_view key) const {
  return name_.empty() ? std::string(key) : fmt::format("{}.{}", name_, key);
}

Json object_with_room(size_t members) {
  Json object(Json::value_t::object);
  object.get_ref<Json::object_t&>().reserve(members);
  return object;
}

std::string to_text(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

}  // namespace isobit
