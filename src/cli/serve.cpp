#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "server/conversation.h"
#include "server/routes.h"

namespace isobit {
namespace {

void report_chat(const ChatFormat& format) {
  if (!format.reasons && !format.calls) return;
  const char* syntax = format.calls == Constraint::CallFormat::kXml ? "XML" : "JSON";
  report("chat", fmt::format("{}reasoning, {}", format.reasons ? "" : "no ",
                             format.calls ? fmt::format("tool calls in {}", syntax) : "no tool calls"));
}

}  // namespace

void run(const ServeCommand& command, const EngineOptions& options) {
  const Json template_defaults = parse_template_defaults(command.template_variables);
  // Before the engine, so that a taken port is reported at once, and so that the server outlives the engine's last
  // callback.
  HttpServer server(command.host, command.port);
  Engine engine(options);
  const Prompter prompter(engine, template_defaults);
  report_engine(engine.info());
  report_chat(prompter.format());
  if (!server.is_loopback() && command.api_key.empty()) {
    report("notice", "anyone who can reach this machine can use the server; --api-key restricts it");
  }
  const AccessPolicy access{command.api_key, command.allowed_origins, server.is_loopback()};
  server.run(make_service(engine, prompter, options.model, access), [&] { report("serving", server.url()); });
}

}  // namespace isobit
