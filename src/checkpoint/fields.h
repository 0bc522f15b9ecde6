// Typed, range-checked reads from one JSON object of a config. A key that is null counts as missing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace isobit {

class Fields {
 public:
  // Errors start with `where`. `object` must outlive this.
  Fields(const Json& object, std::string where);

  const std::string& where() const { return where_; }
  bool has(const char* key) const { return find(key) != nullptr; }
  bool is_null(const char* key) const;

  std::vector<std::string> keys() const;

  // A missing object has no keys.
  Fields object(const char* key) const;
  std::optional<bool> flag(const char* key) const;
  std::optional<std::string> text(const char* key) const;
  std::optional<int> integer(const char* key, int low, int high) const;
  std::optional<double> number(const char* key, double low, double high) const;
  // A lone value counts as a list of one.
  std::vector<std::string> texts(const char* key) const;
  std::vector<int32_t> integers(const char* key) const;

 private:
  const Json* find(const char* key) const;
  std::vector<const Json*> list(const char* key) const;
  int to_integer(const char* key, const Json& value, int low, int high) const;
  void expect(bool holds, const char* key, const Json& value, std::string_view expected) const;

  const Json* object_;
  std::string where_;
};

}  // namespace isobit
