#include "text/chat_template.h"

#include <nlohmann/json.hpp>

#include "base/files.h"
#include "helpers.h"

namespace isobit {
namespace {

using RealTemplates = WithSharedData<>;

std::string render(const std::string& source, const Json& variables = Json::object()) {
  return ChatTemplate(ChatTemplate::Strings{{"default", source}}, {}).render(variables);
}

// Null if the template fails.
Json outcome(const std::string& source, const Json& variables) {
  try {
    return render(source, variables);
  } catch (const Error&) {
    return nullptr;
  }
}

testing::AssertionResult render_fails_with(std::string_view part, const std::string& source,
                                           const Json& variables = Json::object()) {
  return fails_with(part, [&] { render(source, variables); });
}

TEST_F(RealTemplates, MatchJinja2AsSavedOnUnixOrWindows) {
  const std::string day_of_recording =
      "{% macro strftime_now(f) %}{{ {'%Y-%m-%d': '2027-01-02', '%d %b %Y': '02 Jan 2027'}[f] }}{% endmacro %}\n";
  const Json cases = read_json(kShared / "chat-templates" / "expected.json");
  EXPECT_EQ(cases.size(), 305);
  for (const Json& item : cases) {
    SCOPED_TRACE(item["template"].dump() + item["case"].dump());
    const std::string source =
        day_of_recording + read_text(kShared / "chat-templates" / (item["template"].get<std::string>() + ".jinja"));
    std::string with_crlf;
    for (const char c : source) with_crlf.append(c == '\n' ? 1 : 0, '\r').push_back(c);
    EXPECT_EQ(outcome(source, item["ctx"]), item["want"]);
    EXPECT_EQ(outcome(with_crlf, item["ctx"]), item["want"]);
  }
}

TEST(Jinja, LanguageMatchesJinja2) {
  const Json file = read_json(ISOBIT_SOURCE_DIR "/tests/text/jinja_cases.json");
  ASSERT_FALSE(file["cases"].empty());
  for (const Json& item : file["cases"]) {
    EXPECT_EQ(outcome(item["template"], file["variables"]), item["want"]) << item["template"];
  }
}

TEST(Jinja, ErrorsNameTheLine) {
  EXPECT_TRUE(render_fails_with("line 3: no tools", "a\r\n{# \n #}{{ raise_exception(\n'no tools') }}"));
  EXPECT_TRUE(render_fails_with("line 2: 'user' is undefined", "\n{{ user.name }}"));
  EXPECT_TRUE(render_fails_with("line 2: expected endfor", "{% for a in b %}\nc"));
  EXPECT_TRUE(render_fails_with("line 1: the tag 'include'", "{% include 'a' %}"));
  EXPECT_TRUE(render_fails_with("not valid UTF-8", "caf\xE9"));
}

TEST(Jinja, RunawayTemplatesAreStopped) {
  const auto iterate = [](std::string_view next) {
    return fmt::format("{{% set n = namespace(v='a') %}}{{% for i in range(9999) %}}{{% set n.v = {} %}}{{% endfor %}}",
                       next);
  };
  EXPECT_TRUE(render_fails_with("longer than", iterate("n.v ~ n.v")));
  EXPECT_TRUE(render_fails_with("larger than", iterate("[n.v, n.v]")));
  EXPECT_TRUE(render_fails_with("levels deep", iterate("[n.v]")));
  EXPECT_TRUE(render_fails_with("steps", iterate("range(99999)")));
  EXPECT_TRUE(render_fails_with("longer than", "{{ 'a' * 10**18 }}"));
  EXPECT_TRUE(render_fails_with("longer than", "{% for i in range(99999) %}{{ 'a' * 9999 }}{% endfor %}"));
  EXPECT_TRUE(render_fails_with("64 bits", "{{ 10**30 }}"));
  EXPECT_TRUE(render_fails_with("recurses", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"));
  for (const char* opening : {"(", "[", "-", "not ", "1 if 1 else ", "a|", "a.", "a is b(", "1 }}{% if 1 %}{{ "}) {
    EXPECT_TRUE(render_fails_with("nested too deeply", "{{ " + repeat(opening, 10'000) + "1 }}")) << opening;
  }
}

TEST(Jinja, NamespacesMayHoldThemselves) {
  EXPECT_EQ(render("{% set n = namespace(a=1) %}{% set n.me = n %}{{ n.me.me.a }}"), "1");
}

TEST(ChatTemplate, TakesTheFirstSourceThereIs) {
  const ModelFolder folder;
  const auto prompt = [&](const std::filesystem::path& override_file = {}) {
    return ChatTemplate::load(folder.path(), override_file)->render(Json::object());
  };
  EXPECT_EQ(ChatTemplate::load(folder.path()), nullptr);
  folder.write("tokenizer_config.json", R"({"chat_template": "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ tools }}",
      "bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": null})");
  EXPECT_EQ(prompt(), "<s></s>None");
  folder.write("chat_template.json", R"({"chat_template": "json"})");
  EXPECT_EQ(prompt(), "json");
  folder.write("chat_template.jinja", "\xEF\xBB\xBF{{ bos_token }}\r\njinja\r\n");
  EXPECT_EQ(prompt(), "<s>\njinja");
  folder.write("mine.jinja", "mine{{ eos_token }}");
  EXPECT_EQ(prompt(folder.path() / "mine.jinja"), "mine</s>");
  EXPECT_TRUE(fails_with("absent.jinja", [&] { prompt(folder.path() / "absent.jinja"); }));
}

TEST(ChatTemplate, ToolsPickTheirOwnTemplate) {
  const ModelFolder folder;
  folder.write("tokenizer_config.json", R"({"chat_template": [
      {"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]})");
  const auto chat_template = ChatTemplate::load(folder.path());
  EXPECT_EQ(chat_template->render({{"tools", nullptr}}), "plain");
  EXPECT_EQ(chat_template->render({{"tools", Json::array({1})}}), "tools");
}

TEST(ChatTemplate, ContinuesTheFinalMessage) {
  Json variables = parse_json(R"({"messages": [{"content": "a"}, {"content": "a "}]})", "chat");
  variables["continue_final_message"] = true;
  EXPECT_EQ(render("{% for m in messages %}<{{ m.content }}>{% endfor %}", variables), "<a><a ");
  EXPECT_EQ(render("{% for m in messages %}<{{ m.content | trim }}>{% endfor %}", variables), "<a><a");
  EXPECT_TRUE(render_fails_with("drops", "{{ messages[0].content }}", variables));
  variables["messages"][1]["content"] = parse_json(R"([{"text": "b"}, {"text": "c"}, {"type": "image"}])", "parts");
  EXPECT_EQ(render("{% for part in messages[1].content %}<{{ part.text }}>{% endfor %}", variables), "<b><c");
  variables["add_generation_prompt"] = true;
  EXPECT_TRUE(render_fails_with("set only one", "content", variables));
}

}  // namespace
}  // namespace isobit
