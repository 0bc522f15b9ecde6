// The table of routes. A new protocol is a file that protocols.h declares, and its rows here.
#pragma once

#include "base/json.h"
#include "engine/engine.h"
#include "server/access.h"
#include "server/http.h"

namespace isobit {

class Prompter;

// `model_path` is the model as the command line named it.
Service make_service(Engine& engine, const Prompter& prompter, const std::string& model_path, AccessPolicy access);

// Reads the value of --default-chat-template-kwargs.
Json parse_template_defaults(std::string_view text);

// What /server_info says of the model and the machine.
Json describe_engine(const EngineInfo& info);

}  // namespace isobit
