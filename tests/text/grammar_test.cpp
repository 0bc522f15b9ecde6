#include "text/grammar/grammar.h"

#include <algorithm>
#include <thread>

#include "text/helpers.h"
#include "text/tokenizer.h"
#include "text/tokenizer_spec.h"

namespace isobit {
namespace {

using Kind = Constraint::Kind;
using Thinking = Constraint::Thinking;

// A token for each byte, then these. The model has a few spare ids beyond.
constexpr int32_t kEnd = 256;
constexpr int32_t kSpecial = 257;
constexpr int32_t kEndOfThought = 258;
constexpr int kVocabulary = 270;
constexpr int32_t kStopTokens[] = {kEnd};

TokenizerSpec byte_tokenizer() {
  TokenizerSpec spec{.byte_fallback = true};
  for (int byte = 0; byte < 256; ++byte) spec.vocabulary.push_back(fmt::format("<0x{:02X}>", byte));
  spec.added_tokens = {{kEnd, "<end>", true}, {kSpecial, "<start>", true}, {kEndOfThought, "</think>", true}};
  return spec;
}

std::vector<int32_t> allowed(GrammarMatcher& matcher, bool may_stop = true) {
  std::vector<uint32_t> mask((kVocabulary + 31) / 32);
  matcher.fill_mask(mask, may_stop);
  std::vector<int32_t> ids;
  for (int id = 0; id < kVocabulary; ++id) {
    if ((mask[id / 32] >> id % 32 & 1) != 0) ids.push_back(id);
  }
  return ids;
}

bool allows(GrammarMatcher& matcher, int32_t id) { return std::ranges::binary_search(allowed(matcher), id); }

Constraint schema(std::string text) { return {.kind = Kind::kJsonSchema, .text = std::move(text)}; }
Constraint regex(std::string text) { return {.kind = Kind::kRegex, .text = std::move(text)}; }
Constraint grammar(std::string text) { return {.kind = Kind::kGrammar, .text = std::move(text)}; }

class GrammarTest : public testing::Test {
 protected:
  bool takes(const Constraint& constraint, std::string_view output) const {
    GrammarMatcher matcher(compiler_.compile(constraint), kStopTokens);
    for (const unsigned char byte : output) {
      if (!allows(matcher, byte)) return false;
      matcher.accept(byte);
    }
    return allows(matcher, kEnd);
  }

  testing::AssertionResult refuses(const Constraint& constraint, std::string_view reason) const {
    return fails_with(reason, [&] { compiler_.compile(constraint); });
  }

  const Tokenizer tokenizer_{byte_tokenizer()};
  const GrammarCompiler compiler_{tokenizer_, kVocabulary};
};

TEST_F(GrammarTest, EachKindTakesItsOwnLanguage) {
  EXPECT_TRUE(takes({}, R"({"a": [1, null], "b": {}})"));
  EXPECT_FALSE(takes({}, "[1]"));
  EXPECT_FALSE(takes({}, "{\n\n}"));
  EXPECT_TRUE(takes(regex(R"(\d+\.[.é].)"), "12.é東"));
  EXPECT_FALSE(takes(regex("a.b"), "a\nb"));
  EXPECT_TRUE(takes(grammar(R"x(root ::= "(" root ")" | "")x"), "(())"));
  EXPECT_FALSE(takes(grammar(R"x(root ::= "(" root ")" | "")x"), "(()"));
  EXPECT_TRUE(takes(grammar("start: WORD (\",\" WORD)*\nWORD: /[a-z]+/"), "ab,c"));

  const Constraint choice{.kind = Kind::kChoice, .choices = {"a|b", "say \"東\"\\\n\x01", ""}};
  for (const std::string& text : choice.choices) EXPECT_TRUE(takes(choice, text)) << text;
  EXPECT_FALSE(takes(choice, "a"));
}

TEST_F(GrammarTest, SchemasMeanWhatTheStandardSays) {
  EXPECT_TRUE(takes(schema(R"({"type": "string", "maxLength": 2})"), R"("東a")"));
  EXPECT_FALSE(takes(schema(R"({"type": "string", "maxLength": 2})"), "\"\t\""));
  EXPECT_TRUE(takes(schema(R"({"type": "array", "minItems": 1})"), "[1, true]"));
  EXPECT_TRUE(takes(schema(R"({"type": ["object", "null"]})"), R"({"a": 1})"));
  EXPECT_TRUE(takes(schema(R"({"type": "object", "required": ["a"]})"), R"({"a": 1})"));
  EXPECT_FALSE(takes(schema(R"({"type": "object", "required": ["a"]})"), "{}"));
  EXPECT_TRUE(takes(schema(R"({"properties": {"not": {"const": {"if": 1}}}})"), R"({"not": {"if":1}})"));
  EXPECT_TRUE(takes(schema(R"({"oneOf": [{"type": "integer"}, {"type": "number"}]})"), "1.5"));
}

TEST_F(GrammarTest, TheAnswerStartsAfterTheThought) {
  Constraint digits = regex("[0-9]+");
  EXPECT_FALSE(takes(digits, "<think>a</think>1"));

  digits.thinking = Thinking::kOptional;
  EXPECT_TRUE(takes(digits, "1"));
  EXPECT_TRUE(takes(digits, "<think>\n2 < 3 </thin</think>\n\n1"));
  EXPECT_FALSE(takes(digits, "<think>1"));
  EXPECT_FALSE(takes(digits, "<think></think>\n\n\n1"));

  digits.thinking = Thinking::kOpen;
  EXPECT_TRUE(takes(digits, "plan</think>1"));
  EXPECT_FALSE(takes(digits, "1"));
  EXPECT_FALSE(takes(digits, "a</think>b</think>1"));
  GrammarMatcher matcher(compiler_.compile(digits), kStopTokens);
  EXPECT_TRUE(allows(matcher, kEndOfThought));
  EXPECT_FALSE(allows(matcher, kSpecial));
  EXPECT_FALSE(allows(matcher, kVocabulary - 1));
}

TEST_F(GrammarTest, CallsHaveTheTemplatesLayout) {
  const std::string parameters = R"({"properties": {"q": {"type": "string"}, "n": {"$ref": "#/$defs/n"}},
      "required": ["q"], "$defs": {"n": {"type": "array", "items": {"type": "integer"}, "uniqueItems": true}}})";
  Constraint calls{.kind = Kind::kToolCalls, .tools = {{"find", parameters}, {"now", ""}}};
  const auto call = [](std::string_view body) { return fmt::format("<tool_call>\n{}\n</tool_call>", body); };
  const std::string find = call(R"({"name": "find", "arguments": {"q": "東", "n": [1, 2]}})");
  const std::string now = call(R"({"name": "now", "arguments": {}})");
  EXPECT_TRUE(takes(calls, find + "\n" + now));
  EXPECT_FALSE(takes(calls, ""));
  EXPECT_FALSE(takes(calls, call(R"({"name": "find", "arguments": {}})")));
  EXPECT_FALSE(takes(calls, call(R"({"name": "now", "arguments": {"q": "a"}})")));
  calls.parallel_calls = false;
  EXPECT_TRUE(takes(calls, now));
  EXPECT_FALSE(takes(calls, find + "\n" + now));
  calls.kind = Kind::kJsonObject;
  EXPECT_TRUE(takes(calls, now));
  EXPECT_TRUE(takes(calls, "{}"));

  calls.kind = Kind::kToolCalls;
  calls.call_format = Constraint::CallFormat::kXml;
  const std::string start = "<function=find>\n<parameter=q>\na \"b\"\n<c>\n</parameter>\n";
  EXPECT_TRUE(takes(calls, call(start + "<parameter=n>\n[1, 2]\n</parameter>\n</function>")));
  EXPECT_TRUE(takes(calls, call(start + "</function>")));
  EXPECT_TRUE(takes(calls, call("<function=now>\n</function>")));
  EXPECT_FALSE(takes(calls, call(start + "<parameter=n>\nx\n</parameter>\n</function>")));
  EXPECT_FALSE(takes(calls, call(start + "<parameter=n>\t[1]\n</parameter>\n</function>")));
  EXPECT_FALSE(takes(calls, call("<function=find>\n</function>")));
}

TEST_F(GrammarTest, StopTokensComeOnlyAtTheEnd) {
  using Ids = std::vector<int32_t>;
  const auto compiled = compiler_.compile(regex("ab?"));
  GrammarMatcher matcher(compiled, kStopTokens);
  EXPECT_EQ(allowed(matcher), Ids{'a'});
  EXPECT_FALSE(matcher.accept('a'));
  EXPECT_EQ(allowed(matcher), (Ids{'b', kEnd}));
  EXPECT_EQ(allowed(matcher, /*may_stop=*/false), Ids{'b'});
  EXPECT_FALSE(matcher.accept('b'));
  EXPECT_EQ(allowed(matcher, /*may_stop=*/false), Ids{kEnd});
  EXPECT_TRUE(matcher.accept(kEnd));

  GrammarMatcher without_stops(compiled, {});
  EXPECT_TRUE(fails_with("left no token", [&] { without_stops.accept('x'); }));
  EXPECT_FALSE(without_stops.accept('a'));
  EXPECT_TRUE(without_stops.accept('b'));
}

TEST_F(GrammarTest, BadConstraintsAreRefusedWithTheCause) {
  EXPECT_TRUE(refuses(schema("{"), "the JSON schema cannot be used: it is not valid JSON"));
  EXPECT_TRUE(refuses(schema(R"({"type": "text"})"), "Unsupported type"));
  EXPECT_TRUE(refuses(schema(R"({"type": "string", "pattern": 3})"), "the JSON schema cannot be used"));
  EXPECT_TRUE(refuses(schema(R"({"$ref": "#"})"), "Circular"));
  EXPECT_TRUE(refuses(schema(R"({"$ref": "other.json"})"), "cannot be enforced"));
  EXPECT_TRUE(refuses(schema(R"({"items": {"not": {}}})"), "'not' cannot be enforced"));
  EXPECT_TRUE(refuses(schema(R"({"type": "number", "multipleOf": 0.5})"), "multipleOf"));
  EXPECT_TRUE(refuses(schema(R"({"anyOf": [{}], "required": ["a"]})"), "'required' cannot be enforced beside 'anyOf'"));
  EXPECT_TRUE(refuses(schema(R"({"minimum": 3})"), "needs a 'type'"));
  EXPECT_TRUE(refuses(schema(R"({"required": ["a"], "additionalProperties": false})"), "list it in 'properties'"));
  EXPECT_TRUE(refuses(regex("(a"), "the regex cannot be used"));
  EXPECT_TRUE(refuses(regex("(?=a)b"), "the regex cannot be used"));
  EXPECT_TRUE(refuses(grammar("root ::= missing"), "missing"));
  EXPECT_TRUE(refuses(grammar("root ::= root"), "no token can continue"));
  EXPECT_TRUE(refuses({.kind = Kind::kChoice}, "it is empty"));
  EXPECT_TRUE(refuses({.kind = Kind::kToolCalls, .tools = {{"f", R"({"type": 1})"}}}, "in tool 'f'"));
  EXPECT_TRUE(refuses(regex(repeat("a", 20'000)), "larger than 16 KiB"));
  EXPECT_TRUE(refuses(schema(repeat(" ", 2 << 20)), "larger than 1024 KiB"));
}

TEST_F(GrammarTest, DeepNestingOverflowsNoStack) {
  const std::string deep = repeat("(", 400'000) + "a" + repeat(")", 400'000);
  EXPECT_TRUE(refuses(schema(fmt::format(R"({{"type": "string", "pattern": "{}"}})", deep)), "larger than 16 KiB"));
  const std::string in_a_key = fmt::format(R"({{"type": "object", "patternProperties": {{"{}[": {{}}}}}})", deep);
  EXPECT_THROW(compiler_.compile(schema(in_a_key)), Error);
  EXPECT_TRUE(takes(grammar(fmt::format(R"x(root ::= Regex("{}"))x", deep.substr(340'000, 120'001))), "a"));
}

TEST_F(GrammarTest, AGrammarThatGetsEverSlowerEndsItsOwnOutput) {
  const Constraint ambiguous = grammar(R"(root ::= root root root | root root | [^x] | "")");
  EXPECT_TRUE(fails_with("too complex", [&] { takes(ambiguous, repeat("a", 100'000)); }));
  EXPECT_TRUE(takes(ambiguous, "aaa"));
}

TEST_F(GrammarTest, TheCacheSharesGrammarsWithinItsBound) {
  const GrammarCompiler small(tokenizer_, kVocabulary, 100 << 10);
  std::vector<std::shared_ptr<const Grammar>> same(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(same.size());
    for (auto& result : same) threads.emplace_back([&] { result = small.compile(regex("a+")); });
  }
  EXPECT_EQ(std::ranges::count(same, same[0]), 4);

  const std::weak_ptr unused = small.compile(regex("b+"));
  EXPECT_FALSE(unused.expired());
  for (int i = 0; i < 100; ++i) {
    small.compile(regex(std::to_string(i)));
    EXPECT_EQ(small.compile(regex("a+")), same[0]);
  }
  EXPECT_TRUE(unused.expired());
}

}  // namespace
}  // namespace isobit
