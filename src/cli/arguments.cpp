// The one file that includes CLI11, which is slow to compile.
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cctype>
#include <limits>
#include <type_traits>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/foreign_flags.h"
#include "cli/terminal.h"

namespace isobit {
namespace {

constexpr const char* kHidden = "";

// Accepts the habits of other engines' users: underscores, and -tp for --tp.
void respell(std::string& argument) {
  for (const std::string_view dash : {"\u2013", "\u2014", "\u2212"}) {
    const bool looks_like_flag = argument.find(' ') == std::string::npos && argument.find(dash) <= 1 &&
                                 (argument.starts_with(dash) || argument.starts_with('-'));
    require(!looks_like_flag, "{} starts with a typographic dash (an en dash or the like); retype it with hyphens",
            argument);
  }
  const auto name_end = std::ranges::find(argument, '=');
  const std::string name(argument.begin(), name_end);
  if (name.starts_with("--")) std::replace(argument.begin(), name_end, '_', '-');
  if (name == "-tp" || name == "-pp" || name == "-dp") argument.insert(0, "-");
  if (argument == "--disable-radix-cache") argument = "--no-enable-prefix-caching";
}

void add_engine_options(CLI::App& app, EngineOptions& options) {
  options.for_each([&]<typename T>(T& member, const OptionInfo& info) {
    std::string names = fmt::format("--{}", fmt::join(info.names, ",--"));
    if (static_cast<void*>(&member) == &options.model) names += ",MODEL";
    const std::string help(info.help);
    if constexpr (std::is_same_v<T, bool>) {
      app.add_flag(fmt::format("{},!--no-{}", names, *info.names.begin()), member, help)->group("Engine");
    } else {
      app.add_option(names, member, help)->capture_default_str()->group("Engine");
    }
  });
}

void add_foreign_flags(CLI::App& app, std::vector<std::string_view>& ignored) {
  for (const std::string_view name : kIgnoredSwitches) {
    app.add_flag_callback(std::string(name), [&ignored, name] { ignored.push_back(name); })->group(kHidden);
  }
  for (const std::string_view name : kIgnoredOptions) {
    app.add_option_function<std::string>(std::string(name), [&ignored, name](auto&) { ignored.push_back(name); })
        ->group(kHidden);
  }
  for (const UnimplementedFlag& flag : kUnimplementedFlags) {
    const auto check = [&flag](const std::string& value) {
      const std::string_view name = flag.names.substr(0, flag.names.find(','));
      require(!flag.harmless.empty(), "{} is not implemented, and ignoring it would change results; leave it out",
              name);
      require(value == flag.harmless, "{} {} is not implemented; leave it out, or use {}", name, value, flag.harmless);
    };
    app.add_option_function<std::string>(std::string(flag.names), check)->expected(0, 1)->group(kHidden);
  }
}

CLI::Validator at_least(int least) { return CLI::Range(least, std::numeric_limits<int>::max()).description(""); }

void add_sampling_flags(CLI::App& app, SamplingFlags& flags) {
  app.add_option("--temperature", flags.temperature, "0 is greedy (default: the checkpoint's)");
  app.add_option("--top-p", flags.top_p, "Keep the likeliest tokens up to this probability");
  app.add_option("--top-k", flags.top_k, "Keep this many of the likeliest tokens");
}

void add_template_variables(CLI::App& app, std::string& variables) {
  app.add_option("--default-chat-template-kwargs", variables, "A JSON object of variables for the chat template");
}

void add_flags(CLI::App& app, ServeCommand& serve) {
  app.add_option("--host", serve.host, "The address to listen on")->capture_default_str();
  app.add_option("--port", serve.port, "0 picks a free port")->capture_default_str()->check(CLI::Range(0, 65535));
  app.add_option("--api-key", serve.api_key, "Require this bearer token (default: ISOBIT_API_KEY or VLLM_API_KEY)")
      ->check([](const std::string& key) { return key.empty() ? "the key is empty" : ""; });
  // Ignoring vLLM's variable would leave open a server that its owner believes closed.
  for (const char* variable : {"VLLM_API_KEY", "ISOBIT_API_KEY"}) {
    if (const char* key = std::getenv(variable); key && *key) serve.api_key = key;
  }
  app.add_option("--allowed-origins", serve.allowed_origins, "Web origins whose pages may call the server, or *")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->take_all()
      ->transform([](const std::string& origin) {  // vLLM takes a JSON list
        const size_t start = origin.find('"') + 1;
        return start == 0 ? origin : origin.substr(start, origin.rfind('"') - start);
      });
  add_template_variables(app, serve.template_variables);
}

void add_flags(CLI::App& app, ChatCommand& chat) {
  app.add_option("--system-prompt,--system", chat.system_prompt, "The conversation's system message");
  app.add_option("--max-tokens", chat.max_tokens, "Cap on each answer's tokens")->check(at_least(1));
  add_sampling_flags(app, chat.sampling);
  add_template_variables(app, chat.template_variables);
}

void add_flags(CLI::App& app, BenchCommand& bench) {
  const auto add_list = [&](const char* name, std::vector<int>& values, const char* help) {
    app.add_option(name, values, help)->delimiter(',')->allow_extra_args(false)->take_all()->check(at_least(1));
  };
  const auto add_count = [&](const char* name, int& value, const char* help) {
    app.add_option(name, value, help)->capture_default_str()->check(at_least(1));
  };
  add_list("--prefill", bench.prefill, "Prompt lengths (default: 2048 on a GPU, 512 on a CPU)");
  add_list("--decode", bench.decode, "Batch sizes (default: 1,32 on a GPU, 1,8 on a CPU)");
  add_count("--context", bench.context, "Each decoding sequence's prompt length");
  add_count("--decode-tokens", bench.decode_tokens, "Decode steps to time");
  add_count("--repeats", bench.repeats, "Runs to take the median of, after a warm-up");
  add_sampling_flags(app, bench.sampling);
  app.add_option("--peak-gbps", bench.peak_gbps, "The memory's limit, to report the share reached")
      ->check(CLI::PositiveNumber);
  app.add_option("--peak-tflops", bench.peak_tflops, "The arithmetic's limit, likewise")->check(CLI::PositiveNumber);
  app.add_flag("--json", bench.json, "Print JSON in place of a table");
}

void add_flags(CLI::App& app, InspectCommand& inspect) { app.add_flag("--json", inspect.json, "Print JSON"); }

}  // namespace

std::optional<Invocation> parse_arguments(std::vector<std::string> arguments) {
  CLI::App app("An LLM inference and serving engine", "isobit");
  app.set_version_flag("--version", "isobit " ISOBIT_VERSION);
  app.require_subcommand(0, 1);
  app.option_defaults()->take_last();

  Invocation invocation;
  std::vector<std::string_view> ignored;
  const auto add_command = [&](const char* name, const char* help, auto& command) {
    CLI::App& subcommand = *app.add_subcommand(name, help);
    add_flags(subcommand, command);
    add_engine_options(subcommand, invocation.engine);
    add_foreign_flags(subcommand, ignored);
    subcommand.callback([&] { invocation.command = command; });
  };
  ServeCommand serve;
  ChatCommand chat;
  BenchCommand bench;
  InspectCommand inspect;
  add_command("serve", "Serve a model over OpenAI's, Anthropic's and SGLang's HTTP APIs", serve);
  add_command("chat", "Chat with a model in the terminal", chat);
  add_command("bench", "Measure prefill and decode speed", bench);
  add_command("inspect", "Show a model's shape, formats, kernels and memory, without loading it", inspect);

  if (arguments.empty()) arguments = {"--help"};
  std::ranges::for_each(arguments, respell);
  std::ranges::reverse(arguments);  // as CLI11 takes them
  try {
    app.parse(arguments);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    fail("{}; see isobit {}--help", error.what(), chosen.empty() ? "" : chosen.front()->get_name() + " ");
  }
  require(!invocation.engine.model.empty(),
          "no model was given; name a folder or a Hugging Face model after the command");
  if (!ignored.empty()) report("notice", fmt::format("these flags have no effect here: {}", fmt::join(ignored, " ")));
  return invocation;
}

}  // namespace isobit
