#include "text/parsing/call_reader.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>
#include <vector>

#include "base/error.h"

namespace isobit {
namespace {

using Step = CallReader::Step;

Json parse_or_discard(std::string_view text) {
  try {
    return parse_json(text, "a call");
  } catch (const Error&) {
    return Json::value_t::discarded;
  }
}

// Null if `value` is no object or lacks the key.
const Json& member(const Json& value, std::string_view key) {
  static const Json kNull;
  const auto found = value.find(key);
  return found == value.end() ? kNull : *found;
}

std::string in_quotes(std::string_view text) { return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace); }

bool is_control(char byte) { return static_cast<uint8_t>(byte) < ' '; }

void append_escaped(char byte, std::string& json) {
  if (!is_control(byte) && byte != '"' && byte != '\\') return json.push_back(byte);
  const std::string escaped = in_quotes({&byte, 1});
  json.append(escaped, 1, escaped.size() - 2);
}

class JsonCallReader final : public CallReader {
 public:
  Step feed(char byte) override {
    if (depth_ == 0 && byte != '{') return is_blank(byte) ? Step::kReading : Step::kRefused;
    if (in_string_) {
      read_string(byte);
      return Step::kReading;
    }
    if (byte == '<') return Step::kRefused;
    if (byte == '{' && depth_ == 1 && !std::exchange(tried_head_, true)) read_head();
    in_string_ = byte == '"';
    depth_ += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
    destination() += byte;
    in_arguments_ &= depth_ > 1;
    if (depth_ > 0) return Step::kReading;
    if (name.empty()) read_whole();
    return Step::kEnded;
  }

 private:
  std::string& destination() { return in_arguments_ ? arguments : rest_; }

  void read_string(char byte) {
    // Models sometimes write a line break where JSON needs its escape.
    is_control(byte) && !escaped_ ? append_escaped(byte, destination()) : destination().push_back(byte);
    in_string_ = escaped_ || byte != '"';
    escaped_ = !escaped_ && byte == '\\';
  }

  // The usual order, with the name first, lets the arguments stream.
  void read_head() {
    const Json head = parse_or_discard(rest_ + "{}}");
    if (!arguments_in(head).is_object()) return;
    read_name(head);
    in_arguments_ = !name.empty();
  }

  void read_whole() {
    const Json call = parse_or_discard(rest_);
    const Json& given = arguments_in(call);
    read_name(call);
    arguments = given.is_null() ? "{}" : given.is_string() ? given.get<std::string>() : given.dump();
  }

  void read_name(const Json& call) {
    if (const Json& given = member(call, "name"); given.is_string()) name = given;
  }

  static const Json& arguments_in(const Json& call) {
    return member(call, call.contains("arguments") ? "arguments" : "parameters");
  }

  std::string rest_;
  int depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
  bool tried_head_ = false;
  bool in_arguments_ = false;
};

// The given schemas, and all that they reach through $ref, anyOf, oneOf and allOf.
std::vector<const Json*> expand(std::vector<const Json*> schemas, const Json& root) {
  std::set<const Json*> seen(schemas.begin(), schemas.end());
  const auto add = [&](const Json& schema) {
    if (seen.insert(&schema).second) schemas.push_back(&schema);
  };
  for (size_t next = 0; next < schemas.size();) {
    const Json& schema = *schemas[next++];
    for (const std::string_view key : {"anyOf", "oneOf", "allOf"}) {
      for (const Json& alternative : member(schema, key)) add(alternative);
    }
    const Json& reference = member(schema, "$ref");
    if (!reference.is_string() || !reference.get_ref<const std::string&>().starts_with('#')) continue;
    try {
      add(root.at(Json::json_pointer(reference.get<std::string>().substr(1))));
    } catch (const Json::exception&) {
      continue;  // a broken reference says nothing of the type
    }
  }
  return schemas;
}

// By the JSON library's names, in which integers are numbers. Empty if the schema does not say.
std::set<std::string> types_of(const std::string& parameter, const Json& root) {
  std::vector<const Json*> declarations;
  for (const Json* schema : expand({&root}, root)) {
    const Json& declared = member(member(*schema, "properties"), parameter);
    declarations.push_back(declared.is_null() ? &member(*schema, "additionalProperties") : &declared);
  }
  std::set<std::string> types;
  for (const Json* schema : expand(std::move(declarations), root)) {
    for (const Json& type : member(*schema, "type")) {  // a lone value iterates as a list of one
      if (type.is_string()) types.insert(type == "integer" ? "number" : type.get<std::string>());
    }
    for (const Json& value : member(*schema, "enum")) types.insert(value.type_name());
    if (schema->contains("const")) types.insert(member(*schema, "const").type_name());
  }
  return types;
}

std::string to_json(std::string_view value, const std::set<std::string>& types) {
  std::string_view bare = value.substr(0, value.find_last_not_of(kBlanks) + 1);
  bare.remove_prefix(std::min(bare.find_first_not_of(kBlanks), bare.size()));
  // The template prints these as Python does.
  bare = bare == "True" ? "true" : bare == "False" ? "false" : bare == "None" ? "null" : bare;
  const Json parsed = parse_or_discard(bare);
  const bool fits = !types.contains("string") || (!parsed.is_string() && types.contains(parsed.type_name()));
  return fits && !parsed.is_discarded() ? std::string(bare) : in_quotes(value);
}

class XmlCallReader final : public CallReader {
 public:
  explicit XmlCallReader(std::span<const Constraint::Tool> tools) : tools_(tools) {}

  Step feed(char byte) override {
    if (place_ == Place::kStart) return read_start(byte);
    if (place_ == Place::kFunctionName || place_ == Place::kParameterName) return read_name(byte);
    if (std::exchange(at_value_start_, false) && byte == '\n') return Step::kReading;
    held_ += byte;
    Ahead ahead = look_ahead();
    for (; ahead == Ahead::kText; ahead = look_ahead()) {
      if (place_ == Place::kValue)
        streams_ ? append_escaped(held_.front(), arguments) : value_.push_back(held_.front());
      held_.erase(0, 1);
    }
    if (ahead == Ahead::kUnknown) return Step::kReading;
    held_.clear();
    if (place_ == Place::kValue) arguments += streams_ ? "\"" : to_json(std::exchange(value_, {}), types_);
    if (ahead == Ahead::kEnd) {
      arguments += '}';
      return Step::kEnded;
    }
    if (place_ == Place::kValue) arguments += ", ";
    place_ = Place::kParameterName;
    return Step::kReading;
  }

 private:
  enum class Place : uint8_t { kStart, kFunctionName, kBeforeParameters, kParameterName, kValue };
  enum class Ahead : uint8_t { kUnknown, kText, kParameter, kEnd };

  Step read_start(char byte) {
    if (held_.empty() && is_blank(byte)) return Step::kReading;
    if (byte != kFunctionStart[held_.size()]) return Step::kRefused;
    held_ += byte;
    if (held_ == kFunctionStart) {
      held_.clear();
      place_ = Place::kFunctionName;
    }
    return Step::kReading;
  }

  Step read_name(char byte) {
    if (byte == '\n' || (byte == '>' && held_.empty())) return Step::kRefused;
    if (byte != '>') {
      held_ += byte;
    } else if (place_ == Place::kFunctionName) {
      name = std::exchange(held_, {});
      const auto tool = std::ranges::find(tools_, name, &Constraint::Tool::name);
      if (tool != tools_.end()) schema_ = parse_or_discard(tool->parameters);
      arguments += '{';
      place_ = Place::kBeforeParameters;
    } else {
      types_ = types_of(held_, schema_);
      streams_ = types_.size() == 1 && types_.contains("string");
      arguments += in_quotes(std::exchange(held_, {})) + (streams_ ? ": \"" : ": ");
      place_ = Place::kValue;
      at_value_start_ = true;
    }
    return Step::kReading;
  }

  // Values are not escaped, so </parameter> ends one only where one of the format's own tags follows.
  Ahead look_ahead() const {
    constexpr std::string_view kValueEnd = "</parameter>";
    constexpr size_t kMaxGap = 64;
    constexpr std::array<std::pair<std::string_view, Ahead>, 3> kTags = {
        {{"<parameter=", Ahead::kParameter}, {"</function>", Ahead::kEnd}, {kCallEnd, Ahead::kEnd}}};
    std::string_view rest = held_;
    if (place_ == Place::kValue) {
      if (rest.starts_with('\n')) rest.remove_prefix(1);
      if (!rest.starts_with(kValueEnd)) return kValueEnd.starts_with(rest) ? Ahead::kUnknown : Ahead::kText;
      rest.remove_prefix(kValueEnd.size());
      rest.remove_prefix(std::min({rest.find_first_not_of(kBlanks), rest.size(), kMaxGap}));
    }
    for (const auto& [tag, meaning] : kTags) {
      if (tag.starts_with(rest)) return tag == rest ? meaning : Ahead::kUnknown;
    }
    return Ahead::kText;
  }

  std::span<const Constraint::Tool> tools_;
  Json schema_;
  Place place_ = Place::kStart;
  std::string held_;
  std::set<std::string> types_;
  std::string value_;     // unless it streams
  bool streams_ = false;  // a value that can only be a string needs no look at the whole
  bool at_value_start_ = false;
};

}  // namespace

std::unique_ptr<CallReader> make_json_call_reader() { return std::make_unique<JsonCallReader>(); }

std::unique_ptr<CallReader> make_xml_call_reader(std::span<const Constraint::Tool> tools) {
  return std::make_unique<XmlCallReader>(tools);
}

bool is_json_object(std::string_view text) { return parse_or_discard(text).is_object(); }

Json arguments_as_object(std::string_view text) {
  Json parsed = parse_or_discard(text.empty() ? "{}" : text);
  if (parsed.is_object()) return parsed;
  return {{"INVALID_JSON", text}};
}

}  // namespace isobit
