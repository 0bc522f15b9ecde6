// Times compiling and following typical constraints, in CPU time: grammar_benchmark FOLDER_WITH_A_TOKENIZER
#include <fmt/core.h>

#include <algorithm>
#include <ctime>
#include <numeric>

#include "text/grammar/grammar.h"
#include "text/tokenizer.h"

namespace isobit {
namespace {

using Kind = Constraint::Kind;

struct Case {
  std::string name;
  Constraint constraint;
  std::string output;
};

std::vector<Case> cases() {
  const std::string schema = R"({"type": "object", "required": ["name", "age", "story", "tags"], "properties": {
      "name": {"type": "string", "maxLength": 40}, "age": {"type": "integer", "minimum": 0},
      "story": {"type": "string"}, "tags": {"type": "array", "items": {"enum": ["poet", "engineer", "pilot"]}}}})";
  const std::string story = "She wrote the first program for a machine that was never built, in 1843.";
  const std::string json =
      fmt::format(R"({{"name": "Ada Lovelace", "age": 36, "story": "{}", "tags": ["poet", "engineer"]}})", story);
  std::string xml;
  for (const auto& [key, value] :
       {std::pair{"name", "Ada Lovelace"}, {"age", "36"}, {"story", story.c_str()}, {"tags", R"(["poet"])"}}) {
    xml += fmt::format("<parameter={}>\n{}\n</parameter>\n", key, value);
  }
  std::vector<Constraint::Tool> tools(30, {.parameters = schema});
  for (size_t i = 0; i < tools.size(); ++i) tools[i].name = fmt::format("tool_{}", i);
  std::string optional = R"({"properties": {"p": {"type": "string"})";
  for (int i = 0; i < 200; ++i) optional += fmt::format(R"(, "p{}": {{"type": "string"}})", i);

  return {
      {"schema", {.kind = Kind::kJsonSchema, .text = schema}, json},
      {"schema after a thought",
       {.kind = Kind::kJsonSchema, .text = schema, .thinking = Constraint::Thinking::kOpen},
       story + story + "</think>\n\n" + json},
      {"any object", {}, json},
      {"200 optional properties",
       {.kind = Kind::kJsonSchema, .text = optional + "}}"},
       fmt::format(R"({{"p3": "{0}", "p70": "{0}", "p150": "{0}"}})", story)},
      {"30 tools, JSON",
       {.kind = Kind::kToolCalls, .tools = tools},
       fmt::format("<tool_call>\n{{\"name\": \"tool_7\", \"arguments\": {}}}\n</tool_call>", json)},
      {"30 tools, XML",
       {.kind = Kind::kToolCalls, .tools = tools, .call_format = Constraint::CallFormat::kXml},
       fmt::format("<tool_call>\n<function=tool_7>\n{}</function>\n</tool_call>", xml)},
      {R"(regex \w+@\w+\.com)", {.kind = Kind::kRegex, .text = R"(\w+@\w+\.com)"}, "ada_lovelace@analyticalengine.com"},
      {"regex .{1,100}", {.kind = Kind::kRegex, .text = ".{1,100}"}, story},
  };
}

template <typename Action>
double milliseconds(Action action) {
  const std::clock_t start = std::clock();
  action();
  return 1e3 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

void time_cases(const Tokenizer& tokenizer) {
  const GrammarCompiler compiler(tokenizer, tokenizer.size());
  fmt::print("{} tokens; the first use takes {:.0f} ms\n", tokenizer.size(),
             milliseconds([&] { compiler.compile({.kind = Kind::kRegex, .text = "a"}); }));
  std::vector<uint32_t> mask((tokenizer.size() + 31) / 32);
  for (const Case& test : cases()) {
    std::shared_ptr<const Grammar> grammar;
    const double compiling = milliseconds([&] { grammar = compiler.compile(test.constraint); });
    GrammarMatcher matcher(grammar, {});
    std::vector<double> times;
    for (const int32_t token : tokenizer.encode(test.output, false)) {
      times.push_back(milliseconds([&] {
        matcher.fill_mask(mask);
        matcher.accept(token);
      }));
    }
    fmt::print("{:24} compile {:6.0f} ms; a token: mean {:7.3f} ms, worst {:7.3f} ms\n", test.name, compiling,
               std::reduce(times.begin(), times.end()) / std::ssize(times), std::ranges::max(times));
  }
}

}  // namespace
}  // namespace isobit

int main(int count, char** arguments) {
  const auto tokenizer = count == 2 ? isobit::Tokenizer::load(arguments[1]) : nullptr;
  if (!tokenizer) {
    fmt::print(stderr, "usage: grammar_benchmark FOLDER_WITH_A_TOKENIZER\n");
    return 2;
  }
  isobit::time_cases(*tokenizer);
}
