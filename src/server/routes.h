// The table of routes. A new protocol is a file that maps it onto generation.h, and its rows here.
#pragma once

#include "base/json.h"
#include "engine/engine.h"
#include "server/access.h"
#include "server/http.h"

namespace isobit {

// `template_defaults` is an object of chat-template variables, which a request may override.
Service make_service(Engine& engine, const Json& template_defaults, AccessPolicy access);

// Reads the value of --default-chat-template-kwargs.
Json parse_template_defaults(std::string_view text);

// What /server_info says of the model and the machine.
Json describe_engine(const EngineInfo& info);

}  // namespace isobit
