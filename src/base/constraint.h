// The form that an answer must take. It is plain data here because front ends fill it in and text/grammar reads it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace isobit {

struct Constraint {
  enum class Kind : uint8_t {
    kJsonSchema,  // `text` is the schema
    kJsonObject,
    kRegex,    // `text` is matched whole
    kChoice,   // one of `choices`
    kGrammar,  // `text` is GBNF, or Lark
    kToolCalls,
  };
  enum class Thinking : uint8_t {
    kNone,
    kOptional,  // the model may begin with <think>
    kOpen,      // the prompt has begun the thought
  };
  enum class CallFormat : uint8_t { kJson, kXml };
  struct Tool {
    std::string name;
    std::string parameters;  // a JSON schema; if empty, the tool takes none
  };

  Kind kind = Kind::kJsonObject;
  std::string text;
  std::vector<std::string> choices;
  // kToolCalls demands a call to one of these. With any other kind, calls may stand in place of the answer.
  std::vector<Tool> tools;
  CallFormat call_format = CallFormat::kJson;
  bool parallel_calls = true;
  Thinking thinking = Thinking::kNone;  // a thought is free text up to </think>
};

}  // namespace isobit
