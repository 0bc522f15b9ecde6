// Each protocol is a mapping: from a body to the engine's requests and a way to word their output.
#pragma once

#include <string>
#include <string_view>

#include "server/conversation.h"
#include "server/generation.h"
#include "server/request_fields.h"

namespace isobit {

namespace openai {
Order complete(const Engine& engine, const RequestFields& body);
Order chat(const Engine& engine, const Prompter& prompter, const RequestFields& body);
Order respond(const Engine& engine, const Prompter& prompter, const RequestFields& body);
Conversation read_conversation(const RequestFields& body);
std::string error_body(int status, std::string_view message);
}  // namespace openai

namespace anthropic {
Order create_message(const Engine& engine, const Prompter& prompter, const RequestFields& body);
Conversation read_conversation(const RequestFields& body);
std::string error_body(int status, std::string_view message);
}  // namespace anthropic

namespace sglang {
Order generate(const Engine& engine, const RequestFields& body);
std::string error_body(int status, std::string_view message);
}  // namespace sglang

}  // namespace isobit
