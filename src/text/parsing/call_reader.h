// Reads what follows <tool_call>, and gives the arguments in JSON as they come. There is a reader for each format.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/constraint.h"
#include "base/json.h"

namespace isobit {

constexpr std::string_view kCallStart = "<tool_call>";
constexpr std::string_view kCallEnd = "</tool_call>";
constexpr std::string_view kFunctionStart = "<function=";
constexpr std::string_view kBlanks = " \t\r\n";

inline bool is_blank(char byte) { return kBlanks.find(byte) != std::string_view::npos; }

class CallReader {
 public:
  enum class Step : uint8_t {
    kReading,
    kEnded,    // with this byte
    kRefused,  // this byte cannot be part of a call
  };

  virtual ~CallReader() = default;
  virtual Step feed(char byte) = 0;

  std::string name;       // empty until this is known to be a call
  std::string arguments;  // only appended to, so the caller may clear it
};

// {"name": "f", "arguments": {"p": "value"}}
std::unique_ptr<CallReader> make_json_call_reader();
// <function=f><parameter=p>value</parameter></function>. The tools, which give the values' types, must outlive it.
std::unique_ptr<CallReader> make_xml_call_reader(std::span<const Constraint::Tool> tools);

bool is_json_object(std::string_view text);

// A call's arguments where only an object will do. Text that is no object is kept under the key INVALID_JSON.
Json arguments_as_object(std::string_view text);

}  // namespace isobit
