#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <mutex>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/terminal.h"
#include "server/routes.h"

namespace isobit {
namespace {

std::atomic<bool> interrupted = false;

// Without SA_RESTART, so that Ctrl-C also ends a wait for input.
void catch_interrupts() {
  struct sigaction action{};
  action.sa_handler = [](int) { interrupted = true; };
  sigaction(SIGINT, &action, nullptr);
}

// Empty at the end of input. Ctrl-C discards the line being typed.
std::optional<std::string> read_line(bool interactive) {
  while (true) {
    interrupted = false;
    if (interactive) std::fputs("> ", stderr);
    std::string line;
    if (std::getline(std::cin, line)) {
      if (line.ends_with('\r')) line.pop_back();
      if (line.starts_with("\uFEFF")) line.erase(0, std::string_view("\uFEFF").size());
      return line;
    }
    if (interactive) std::fputs("\n", stderr);
    if (!interrupted) return std::nullopt;
    std::cin.clear();
    std::clearerr(stdin);
  }
}

// Prints the answer as it comes, and returns it.
std::string stream_answer(Engine& engine, Request request) {
  struct Answer {
    std::mutex mutex;
    std::condition_variable changed;
    std::string text;
    Output last;
  };
  const auto answer = std::make_shared<Answer>();
  const RequestId id = engine.submit(std::move(request), [answer](Output news) {
    const std::scoped_lock lock(answer->mutex);
    answer->text += news.text;
    answer->last = std::move(news);
    answer->changed.notify_one();
  });
  size_t shown = 0;
  for (bool finished = false; !finished;) {
    std::unique_lock lock(answer->mutex);
    // A signal handler cannot notify, so the wait is short.
    answer->changed.wait_for(lock, std::chrono::milliseconds(50),
                             [&] { return answer->text.size() > shown || answer->last.finish; });
    const std::string news = answer->text.substr(std::exchange(shown, answer->text.size()));
    finished = answer->last.finish.has_value();
    lock.unlock();
    std::fputs(printable(news).c_str(), stdout);
    std::fflush(stdout);
    if (interrupted.exchange(false)) engine.abort(id);
  }
  std::puts("");
  std::fflush(stdout);
  require(answer->last.finish != FinishReason::kError, "{}", answer->last.error);
  if (answer->last.finish == FinishReason::kLength) report("notice", "the answer was cut off at the token limit");
  return answer->text;
}

Json message(std::string_view role, std::string_view content) { return {{"role", role}, {"content", content}}; }

}  // namespace

void run(const ChatCommand& command, const EngineOptions& options) {
  Json variables = parse_template_defaults(command.template_variables);
  variables["add_generation_prompt"] = true;
  Json opening = Json::array();
  if (!command.system_prompt.empty()) opening.push_back(message("system", command.system_prompt));
  Json& messages = variables["messages"] = opening;

  Engine engine(options);
  require(engine.info().has_tokenizer, "chat needs a tokenizer, and this model has none; name one with --tokenizer");
  SamplingParams sampling = command.sampling.over(engine.info().default_sampling);
  if (command.max_tokens) sampling.max_tokens = command.max_tokens;
  report_engine(engine.info());
  const bool interactive = isatty(STDIN_FILENO) != 0;
  if (interactive) {
    catch_interrupts();
    report("chat", "Ctrl-C stops an answer, /clear starts over, Ctrl-D leaves");
  }

  while (const std::optional<std::string> line = read_line(interactive)) {
    if (*line == "/clear") messages = opening;
    if (*line == "/clear" || line->empty()) continue;
    messages.push_back(message("user", *line));
    try {
      messages.push_back(message("assistant", stream_answer(engine, {engine.encode_chat(variables), sampling})));
    } catch (const Error& error) {
      if (!interactive) throw;
      report("error", error.what());
      messages.erase(messages.size() - 1);
    }
  }
}

}  // namespace isobit
