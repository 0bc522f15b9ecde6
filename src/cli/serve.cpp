#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "server/routes.h"

namespace isobit {

void run(const ServeCommand& command, const EngineOptions& options) {
  const Json template_defaults = parse_template_defaults(command.template_variables);
  // Before the engine, so that a taken port is reported at once, and so that the server outlives the engine's last
  // callback.
  HttpServer server(command.host, command.port);
  Engine engine(options);
  report_engine(engine.info());
  if (!server.is_loopback() && command.api_key.empty()) {
    report("notice", "anyone who can reach this machine can use the server; --api-key restricts it");
  }
  const AccessPolicy access{command.api_key, command.allowed_origins, server.is_loopback()};
  server.run(make_service(engine, template_defaults, access), [&] { report("serving", server.url()); });
}

}  // namespace isobit
