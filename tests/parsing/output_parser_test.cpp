#include "text/parsing/output_parser.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "base/error.h"

namespace isobit {
namespace {

using Ending = OutputParser::Ending;
using Thinking = Constraint::Thinking;
using CallFormat = Constraint::CallFormat;

constexpr std::string_view kSchema = R"({
  "$defs": {"Text": {"type": "string"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"$ref": "#/absent"}]}},
  "properties": {
    "text": {"type": "string"}, "optional": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "referred": {"$ref": "#/$defs/Text"}, "listed": {"enum": ["1", "2"]}, "either": {"type": ["string", "integer"]},
    "count": {"type": "integer"}, "flag": {"type": "boolean"}, "items": {"type": "array"},
    "loop": {"$ref": "#/$defs/Loop"}}})";

OutputFormat format_of(Thinking thinking, CallFormat calls = CallFormat::kJson) {
  return {.thinking = thinking, .call_format = calls, .tools = {{"f", std::string(kSchema)}, {"g", ""}}};
}

// As "[reasoning]...[text]...[f]...".
std::string parse_cut(const OutputFormat& format, std::string_view text, const std::vector<size_t>& cuts,
                      Ending ending) {
  OutputParser parser(format);
  std::string result;
  std::optional<Piece> last;
  const auto add = [&](const std::vector<Piece>& pieces) {
    for (const Piece& piece : pieces) {
      if (!last || !piece.continues(*last)) {
        const bool is_call = piece.kind == Piece::Kind::kCall;
        EXPECT_NE(is_call, piece.name.empty());
        result += fmt::format("[{}]", is_call ? piece.name : piece.kind == Piece::Kind::kText ? "text" : "reasoning");
      }
      result += piece.text;
      last = piece;
    }
  };
  size_t start = 0;
  for (const size_t cut : cuts) {
    add(parser.feed(text.substr(start, cut - start), Ending::kNotYet));
    start = cut;
  }
  add(parser.feed(text.substr(start), ending));
  return result;
}

// Also checks that a cut at any one place, or at all of them, changes nothing.
std::string parse(const OutputFormat& format, std::string_view text, Ending ending = Ending::kStopped) {
  std::string whole = parse_cut(format, text, {}, ending);
  std::vector<size_t> everywhere;
  for (size_t cut = 0; cut <= text.size(); ++cut) {
    EXPECT_EQ(parse_cut(format, text, {cut}, ending), whole) << "cut at " << cut;
    everywhere.push_back(cut);
  }
  EXPECT_EQ(parse_cut(format, text, everywhere, ending), whole);
  return whole;
}

std::string json_call(std::string_view name, std::string_view arguments) {
  return fmt::format("<tool_call>\n{{\"name\": \"{}\", \"arguments\": {}}}\n</tool_call>", name, arguments);
}

std::string parse_xml(std::initializer_list<std::pair<std::string_view, std::string_view>> parameters) {
  std::string text = "<tool_call>\n<function=f>\n";
  for (const auto& [name, value] : parameters) text += fmt::format("<parameter={}>\n{}\n</parameter>\n", name, value);
  return parse(format_of(Thinking::kNone, CallFormat::kXml), text + "</function>\n</tool_call>");
}

const OutputFormat kOptional = format_of(Thinking::kOptional);
const OutputFormat kOpen = format_of(Thinking::kOpen);

TEST(OutputParser, SeparatesTheThoughtFromTheAnswer) {
  EXPECT_EQ(parse(kOptional, "<think>\na < b\n\nso\n</think>\n\n Hi\n"), "[reasoning]a < b\n\nso[text] Hi\n");
  EXPECT_EQ(parse(kOptional, "\n<think>\n\n</think>\n\nHi"), "[text]Hi");
  EXPECT_EQ(parse(kOptional, "\n <thin ice <think>a</think>"), "[text]\n <thin ice <think>a</think>");
  EXPECT_EQ(parse(kOptional, " <thi"), "[text] <thi");
}

TEST(OutputParser, FollowsAThoughtThatThePromptOpened) {
  EXPECT_EQ(parse(kOpen, "plan</think>Hi"), "[reasoning]plan[text]Hi");
  EXPECT_EQ(parse(kOpen, "<think>plan<</think>Hi</think>"), "[reasoning]plan<[text]Hi</think>");
  EXPECT_EQ(parse(kOpen, "\n</think>\n\nHi"), "[text]Hi");
  EXPECT_EQ(parse(kOpen, "plan</thi", Ending::kCutOff), "[reasoning]plan</thi");
}

TEST(OutputParser, ChangesNothingWithThinkingOffAndNoTools) {
  const std::string text = "\n<think>a</think> " + json_call("f", "{}") + "\n";
  EXPECT_EQ(parse({}, text), "[text]" + text);
}

TEST(OutputParser, KeepsJsonArgumentsAsWritten) {
  for (const std::string arguments :
       {R"({"q":"东京 \"塔\"","n":3})", R"({"a": [{"b": "}</tool_call>\\"}], "c": 1e400})"}) {
    EXPECT_EQ(parse(kOptional, json_call("f", arguments)), "[f]" + arguments);
  }
  EXPECT_EQ(parse(kOptional, json_call("f", "{\"a\": \"b\nc\"}")), R"([f]{"a": "b\nc"})");
}

TEST(OutputParser, StreamsArgumentsBeforeTheCallEnds) {
  OutputParser json(kOptional);
  EXPECT_EQ(json.feed(R"(<tool_call>{"name": "f", "arguments": {"text": "so f)", Ending::kNotYet),
            (std::vector<Piece>{{Piece::Kind::kCall, R"({"text": "so f)", "f"}}));
  const OutputFormat format = format_of(Thinking::kNone, CallFormat::kXml);
  OutputParser xml(format);
  EXPECT_EQ(xml.feed("<tool_call><function=f><parameter=text>\nso f", Ending::kNotYet),
            (std::vector<Piece>{{Piece::Kind::kCall, R"({"text": "so f)", "f"}}));
}

TEST(OutputParser, ReadsJsonCallsInUnusualShapes) {
  EXPECT_EQ(parse(kOptional, R"(<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>)"), R"([f]{"a":1})");
  EXPECT_EQ(parse(kOptional, R"(<tool_call>{"name": "g"}<tool_call>{"name": "other"})"), "[g]{}[other]{}");
  EXPECT_EQ(parse(kOptional, json_call("f", R"("{\"a\": 1}")")), R"([f]{"a": 1})");
  EXPECT_EQ(parse(kOptional, "<tool_call>{\"name\": \"f\", \"arguments\": {}\n</tool_call>"), "[f]{}");
}

TEST(OutputParser, FindsSeveralCallsAmongText) {
  const std::string text = "Let me see.\n\n" + json_call("f", "{}") + "\n" + json_call("g", R"({"a": 1})") + "\n";
  EXPECT_EQ(parse(kOptional, text), R"([text]Let me see.[f]{}[g]{"a": 1})");
  EXPECT_EQ(parse(kOptional, text + "Done"), "[text]Let me see.[f]{}[g]{\"a\": 1}[text]\nDone");
  OutputFormat format = kOptional;
  format.parallel_calls = false;
  EXPECT_EQ(parse(format, text), "[text]Let me see.[f]{}");
  format.calls_after_text = false;
  EXPECT_EQ(parse(format, text), "[text]" + text);
}

TEST(OutputParser, WhatIsNoCallIsText) {
  for (const std::string text :
       {"Write <tool_call> 東 and </tool_call>.", "<tool_call>{\"a\": 1}</tool_call>", "<tool_call>{oops}",
        "a <tool_call>\n{\"name\": \"f", "a <tool_", "<tool_call><function=>"}) {
    for (const CallFormat calls : {CallFormat::kJson, CallFormat::kXml}) {
      EXPECT_EQ(parse(format_of(Thinking::kOptional, calls), text), "[text]" + text);
    }
  }
}

TEST(OutputParser, ACallThatIsCutOffKeepsItsArgumentsSoFar) {
  EXPECT_EQ(parse(kOptional, R"(<tool_call>{"name": "f", "arguments": {"a": "b)", Ending::kCutOff), R"([f]{"a": "b)");
  EXPECT_EQ(parse(kOptional, R"(<tool_call>{"name": "f", "arguments": {}}</tool_)", Ending::kCutOff), "[f]{}");
}

TEST(OutputParser, ACallInAThoughtCountsOnlyIfNothingFollows) {
  const std::string call = json_call("f", R"({"a": 1})");
  const std::string thought = "plan\n" + call;
  EXPECT_EQ(parse(kOpen, thought + "\n</think>\n\n"), R"([reasoning]plan[f]{"a": 1})");
  EXPECT_EQ(parse(kOpen, thought + "\n" + call), R"([reasoning]plan[f]{"a": 1}[f]{"a": 1})");
  EXPECT_EQ(parse(kOpen, thought, Ending::kCutOff), "[reasoning]" + thought);
  EXPECT_EQ(parse(kOpen, thought + " no</think>"), "[reasoning]" + thought + " no");
  EXPECT_EQ(parse(kOpen, thought + "\n</think>Hi"), "[reasoning]" + thought + "[text]Hi");
  EXPECT_EQ(parse(kOpen, thought + "</think>" + json_call("g", "{}")), "[reasoning]" + thought + "[g]{}");
  EXPECT_EQ(parse(kOpen, json_call("other", "{}") + "</think>"), "[reasoning]" + json_call("other", "{}"));
  EXPECT_EQ(parse(kOpen, "I could write <tool_call> here.</think>Hello"),
            "[reasoning]I could write <tool_call> here.[text]Hello");
  EXPECT_EQ(parse(kOpen, "<tool_call>{\"na</think>Hi"), "[reasoning]<tool_call>{\"na[text]Hi");
}

TEST(OutputParser, XmlStringsStayStrings) {
  for (const std::string_view name : {"text", "optional", "referred", "listed"}) {
    for (const std::string_view value : {"90210", "true", "a &amp; b", "[1]", " 东京 ", ""}) {
      EXPECT_EQ(parse_xml({{name, value}}), fmt::format(R"([f]{{"{}": "{}"}})", name, value));
    }
    EXPECT_EQ(parse_xml({{name, "\"a\"\n\t\\\n"}}), fmt::format(R"([f]{{"{}": "\"a\"\n\t\\\n"}})", name));
  }
}

TEST(OutputParser, XmlValuesTakeTheSchemasTypesInAnyOrder) {
  EXPECT_EQ(
      parse_xml({{"items", R"([1, "a"])"}, {"flag", "True"}, {"count", "123456789012345678901"}, {"optional", "None"}}),
      R"([f]{"items": [1, "a"], "flag": true, "count": 123456789012345678901, "optional": null})");
  EXPECT_EQ(parse_xml({{"either", "3"}, {"count", "many"}, {"loop", "4"}, {"unknown", "x"}}),
            R"([f]{"either": 3, "count": "many", "loop": 4, "unknown": "x"})");
  EXPECT_EQ(parse_xml({}), "[f]{}");
}

TEST(OutputParser, AnXmlValueMayHoldXml) {
  EXPECT_EQ(parse_xml({{"text", "<parameter>a\n</parameter>\n</function >"}, {"count", "1"}}),
            R"([f]{"text": "<parameter>a\n</parameter>\n</function >", "count": 1})");
}

TEST(OutputParser, RandomFragmentsParseAlikeHoweverTheyAreCut) {
  constexpr auto kFragments = std::to_array<std::string_view>(
      {"<think>", "</think>", "<tool_call>", "</tool_call>", R"(<tool_call>{"name": "f", "arguments": {)",
       "<tool_call><function=f>", "<parameter=text>", "<parameter=count>", "</parameter>", "</function>", "}", "}}",
       "\"", "\\", "\n", " ", "<", "東", "1"});
  std::mt19937 random(1);
  for (int trial = 0; trial < 600; ++trial) {
    std::string text;
    for (int i = 0; i < 10; ++i) text += kFragments[random() % kFragments.size()];
    const OutputFormat format = format_of(static_cast<Thinking>(trial % 3), static_cast<CallFormat>(trial % 2));
    const std::string result = parse(format, text);
    // Without a call, no character of the text is lost.
    if (result.find("[f]") == std::string::npos) {
      EXPECT_EQ(std::ranges::count(result, '1'), std::ranges::count(text, '1')) << text;
    }
  }
}

}  // namespace
}  // namespace isobit
