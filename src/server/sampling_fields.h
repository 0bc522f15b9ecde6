// The fields of a generating request that the protocols share.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "server/request_fields.h"

namespace isobit {

// Refuses a body that names another model, or that sets a field which would change results and is not implemented.
void check_servable(const Engine& engine, const RequestFields& fields);

// All but the prompt, the length and the logprobs, which each protocol names in its own way. What is absent is the
// checkpoint's default.
Request read_request(const Engine& engine, const RequestFields& fields);

bool is_streamed(const RequestFields& body);

// Bounds the memory that it takes to copy a request for each of several prompts.
void check_copies(const Request& request, size_t prompts);

// Reads an object whose type is text, json_object or json_schema. A request has one constraint at most.
void read_response_format(const RequestFields& format, SamplingParams& sampling);

// A text, a list of token ids, or a list of either.
std::span<const Json> split_prompts(const RequestFields& body, std::string_view key);
// Adds no BOS to a text that has its own, such as one that the client rendered from a chat template.
std::vector<int32_t> encode_prompt(const Engine& engine, const Json& text_or_ids, bool add_special_tokens = true);

}  // namespace isobit
