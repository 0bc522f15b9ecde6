// Typed reading of a request's JSON, with errors that name the field. Null counts as absent. Ranges are the engine's
// to check.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace isobit {

// T is bool, int, int64_t, float, std::string, or a vector of int or of std::string.
template <typename T>
T read_as(const Json& value, std::string_view name);

// A view of an object.
class RequestFields {
 public:
  // `name` is the object's own, and empty for the request's body.
  explicit RequestFields(const Json& object, std::string name = "");

  const Json& json() const { return object_; }
  const Json* find(std::string_view key) const;
  const Json& at(std::string_view key) const;
  // An empty object if absent.
  RequestFields object(std::string_view key) const;
  // The items of a list; none if absent.
  std::vector<RequestFields> objects(std::string_view key) const;
  std::string name_of(std::string_view key) const;

  template <typename T>
  T required(std::string_view key) const {
    return read_as<T>(at(key), name_of(key));
  }

  template <typename T>
  std::optional<T> get(std::string_view key) const {
    return find(key) ? std::optional(required<T>(key)) : std::nullopt;
  }

 private:
  const Json& object_;
  std::string name_;
};

// An ordered object copies its members, however large, each time it grows. This one will not until it has `members`.
Json object_with_room(size_t members);

// Compact, with any bytes that are not UTF-8 replaced.
std::string to_text(const Json& value);

}  // namespace isobit
