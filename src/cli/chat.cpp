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
#include "server/conversation.h"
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

// Reasoning goes to stderr, so that stdout holds only answers.
class Printer {
 public:
  explicit Printer(const OutputFormat& format) : parser_(format) {}

  void print(const Output& news) {
    for (const Piece& piece : parse_output(parser_, news)) {
      const bool is_reasoning = piece.kind == Piece::Kind::kReasoning;
      if (std::exchange(in_reasoning_, is_reasoning) != is_reasoning)
        std::fputs(is_reasoning ? "thinking: " : "\n\n", stderr);
      if (!is_reasoning) answer_ += piece.text;
      std::fputs(printable(piece.text).c_str(), is_reasoning ? stderr : stdout);
    }
    if (news.finish && in_reasoning_) std::fputs("\n", stderr);
    if (news.finish) std::puts("");
    std::fflush(stdout);
  }

  const std::string& answer() const { return answer_; }

 private:
  OutputParser parser_;
  std::string answer_;
  bool in_reasoning_ = false;
};

// Prints the answer as it comes, and returns it.
std::string stream_answer(Engine& engine, Request request, const OutputFormat& format) {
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
  Printer printer(format);
  for (bool finished = false; !finished;) {
    std::unique_lock lock(answer->mutex);
    // A signal handler cannot notify, so the wait is short.
    answer->changed.wait_for(lock, std::chrono::milliseconds(50),
                             [&] { return !answer->text.empty() || answer->last.finish; });
    const Output news{.text = std::exchange(answer->text, {}), .finish = answer->last.finish};
    lock.unlock();
    finished = news.finish.has_value();
    printer.print(news);
    if (interrupted.exchange(false)) engine.abort(id);
  }
  require(answer->last.finish != FinishReason::kError, "{}", answer->last.error);
  if (answer->last.finish == FinishReason::kLength) report("notice", "the answer was cut off at the token limit");
  return printer.answer();
}

}  // namespace

void run(const ChatCommand& command, const EngineOptions& options) {
  const Json template_defaults = parse_template_defaults(command.template_variables);
  Conversation opening;
  if (!command.system_prompt.empty()) opening.add("system", command.system_prompt);
  Conversation conversation = opening;

  Engine engine(options);
  const Prompter prompter(engine, template_defaults);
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
    if (*line == "/clear") conversation = opening;
    if (*line == "/clear" || line->empty()) continue;
    conversation.add("user", *line);
    try {
      Request request{.sampling = sampling};
      const OutputFormat format = prompter.prepare(conversation, request);
      conversation.add("assistant", stream_answer(engine, std::move(request), format));
    } catch (const Error& error) {
      if (!interactive) throw;
      report("error", error.what());
      conversation.messages.erase(conversation.messages.size() - 1);
    }
  }
}

}  // namespace isobit
