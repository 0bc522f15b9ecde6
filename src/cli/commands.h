// The program's commands and what each is told.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "engine/options.h"
#include "engine/request.h"

namespace isobit {

// Overrides of the checkpoint's sampling defaults.
struct SamplingFlags {
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int> top_k;

  SamplingParams over(SamplingParams sampling) const {
    sampling.temperature = temperature.value_or(sampling.temperature);
    sampling.top_p = top_p.value_or(sampling.top_p);
    sampling.top_k = top_k.value_or(sampling.top_k);
    return sampling;
  }
};

struct ServeCommand {
  std::string host = "127.0.0.1";
  int port = 8000;
  std::string api_key;
  std::vector<std::string> allowed_origins;
  std::string template_variables = "{}";
};

struct ChatCommand {
  std::string system_prompt;
  std::string template_variables = "{}";
  std::optional<int> max_tokens;
  SamplingFlags sampling;
};

struct BenchCommand {
  std::vector<int> prefill;  // prompt lengths
  std::vector<int> decode;   // batch sizes. If both are empty, the device's defaults run
  int context = 128;
  int decode_tokens = 128;
  int repeats = 3;
  SamplingFlags sampling;
  std::optional<double> peak_gbps;
  std::optional<double> peak_tflops;
  bool json = false;
};

struct InspectCommand {
  bool json = false;
};

struct Invocation {
  EngineOptions engine;
  std::variant<ServeCommand, ChatCommand, BenchCommand, InspectCommand> command;
};

// Empty if the arguments only asked for help or the version, which has then been printed.
std::optional<Invocation> parse_arguments(std::vector<std::string> arguments);

void run(const ServeCommand& command, const EngineOptions& options);
void run(const ChatCommand& command, const EngineOptions& options);
void run(BenchCommand command, EngineOptions options);
void run(const InspectCommand& command, const EngineOptions& options);

}  // namespace isobit
