#include "text/grammar/schema.h"

#include <algorithm>
#include <initializer_list>
#include <nlohmann/json.hpp>

#include "text/unicode.h"

namespace isobit {
namespace {

using Keywords = std::initializer_list<std::string_view>;

const Keywords kNeverEnforced = {"not",          "if",          "contains",     "dependentRequired", "dependentSchemas",
                                 "dependencies", "$dynamicRef", "$recursiveRef"};
// Beside one of these, xgrammar reads no other keyword.
const Keywords kCombinators = {"$ref", "anyOf", "oneOf", "allOf"};
const Keywords kOfObjectsAndArrays = {"properties", "required", "patternProperties", "items", "prefixItems"};
const Keywords kNeedingAType = {"minimum",    "maximum",   "exclusiveMinimum", "exclusiveMaximum",
                                "multipleOf", "minLength", "maxLength",        "pattern",
                                "minItems",   "maxItems",  "minProperties",    "maxProperties"};

const Keywords kHoldingASchema = {"items", "additionalProperties", "unevaluatedProperties", "unevaluatedItems"};
const Keywords kHoldingSchemas = {
    "properties", "patternProperties", "$defs", "definitions", "prefixItems", "anyOf", "oneOf", "allOf"};

// Empty if the schema has none of them.
std::string_view first_of(const Json& schema, Keywords keywords) {
  const auto* found = std::ranges::find_if(keywords, [&](std::string_view key) { return schema.contains(key); });
  return found == keywords.end() ? "" : *found;
}

bool has_type(const Json& schema, const char* name) {
  const auto type = schema.find("type");
  return type != schema.end() && std::find(type->begin(), type->end(), name) != type->end();
}

void refuse_unenforceable(const Json& schema) {
  const std::string_view never = first_of(schema, kNeverEnforced);
  require(never.empty(), "'{}' cannot be enforced, so remove it", never);
  require(schema.value("uniqueItems", Json()) != true, "'uniqueItems' cannot be enforced, so remove it");

  const std::string_view bound = first_of(schema, kNeedingAType);
  if (const std::string_view combinator = first_of(schema, kCombinators); !combinator.empty()) {
    const std::string_view beside = bound.empty() ? first_of(schema, kOfObjectsAndArrays) : bound;
    require(beside.empty(), "'{}' cannot be enforced beside '{}', so move it inside", beside, combinator);
  }
  require(bound.empty() || !first_of(schema, {"type", "enum", "const"}).empty(), "'{}' needs a 'type' beside it",
          bound);
}

// xgrammar allows only the items and properties that a schema lists.
void list_implied_members(Json& schema) {
  if (has_type(schema, "array") && first_of(schema, {"items", "prefixItems", "unevaluatedItems"}).empty()) {
    schema["items"] = true;
  }
  if (has_type(schema, "object") &&
      first_of(schema, {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties"}).empty()) {
    schema["additionalProperties"] = true;
  }
  const Json required = schema.value("required", Json::array());
  if (required.empty()) return;
  require(required.is_array() && required.size() <= kMaxJsonKeys && std::ranges::all_of(required, &Json::is_string),
          "'required' must be a list of at most {} names", kMaxJsonKeys);
  const bool takes_any =
      schema.value("additionalProperties", Json(true)) == true && !schema.contains("patternProperties");
  Json& properties = schema.emplace("properties", Json::object()).first.value();
  require(properties.is_object(), "'properties' must be an object");
  for (const Json& name : required) {
    const bool is_new = properties.emplace(name.get<std::string>(), true).second;
    require(!is_new || takes_any, "{} is required, so list it in 'properties'", name.dump());
  }
}

// With any other character in a pattern, xgrammar lets its wildcards match a string's closing quote.
std::string in_printable_ascii(std::string_view pattern) {
  require(pattern.size() <= kMaxRegexBytes, "a pattern is larger than {} KiB; shorten it", kMaxRegexBytes >> 10);
  std::string result;
  bool escaped = false;
  for (; !pattern.empty(); pattern.remove_prefix(first_character(pattern).size())) {
    const uint32_t code = code_point(first_character(pattern));
    if (code >= ' ' && code <= '~') {
      result += static_cast<char>(code);
    } else {
      result += fmt::format("{}u{{{:x}}}", escaped ? "" : "\\", code);
    }
    escaped = !escaped && code == '\\';
  }
  return result;
}

}  // namespace

void prepare_schema(Json& schema, SchemaUse use) {
  if (!schema.is_object()) return;
  if (use.unenforceable == Unenforceable::kRefuse) refuse_unenforceable(schema);
  if (use.bare_strings) {
    for (const char* key : {"minLength", "maxLength", "format"}) schema.erase(key);
  } else if (const auto pattern = schema.find("pattern"); pattern != schema.end() && pattern->is_string()) {
    *pattern = in_printable_ascii(pattern->get<std::string>());
  }
  for (const std::string_view key : kHoldingASchema) {
    if (schema.contains(key)) prepare_schema(schema[key], use);
  }
  for (const std::string_view key : kHoldingSchemas) {
    if (!schema.contains(key)) continue;
    for (Json& part : schema[key]) prepare_schema(part, use);
  }
  list_implied_members(schema);
}

}  // namespace isobit
