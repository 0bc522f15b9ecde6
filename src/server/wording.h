// Small parts of an answer that the protocols word alike.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "engine/engine.h"

namespace isobit {

// Never the same twice in one process.
std::string new_id(std::string_view prefix);

// Server-sent events. `data` is one line.
std::string data_event(std::string_view data);
std::string named_event(std::string_view name, std::string_view data);

// Tells any two tokens apart, even parts of characters.
std::string token_name(const Engine& engine, int32_t id, bool as_id = false);

// Widening is exact and JSON gets the shortest digits that identify the double, so every bit survives.
double logprob_number(float logprob);

std::string_view finish_name(FinishReason reason);

}  // namespace isobit
