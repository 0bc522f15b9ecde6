#include "engine/inspect.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/sizes.h"
#include "cli/commands.h"
#include "cli/terminal.h"
#include "server/request_fields.h"

namespace isobit {
namespace {

void print_line(std::string_view label, std::string_view text) { fmt::print("{:<12}{}\n", label, printable(text)); }

int64_t number(const Json& object, const char* key) { return object[key].get<int64_t>(); }

std::string text(const Json& object, const char* key) { return object[key].get<std::string>(); }

std::string bytes(const Json& object, const char* key) { return format_bytes(number(object, key)); }

std::string kibibytes(const Json& object, const char* key) {
  return fmt::format("{:.1f} KiB", object[key].get<double>() / 1024);
}

std::string billions(const Json& object, const char* key) {
  return fmt::format("{:.3g}B", object[key].get<double>() / 1e9);
}

void print_architecture(const Json& report) {
  const Json& shape = report["architecture"];
  print_line("model",
             fmt::format("{} ({}), from its {}", text(report, "model"), text(shape, "family"), text(report, "source")));
  print_line("parameters", fmt::format("{}, of which a token is multiplied by {}", billions(report, "parameters"),
                                       billions(report, "active_parameters")));
  std::vector<std::string> layers;
  if (const int64_t count = number(shape, "full_attention_layers"))
    layers.push_back(fmt::format("{} full attention", count));
  if (const int64_t count = number(shape, "windowed_layers")) {
    layers.push_back(fmt::format("{} windowed ({} tokens)", count, number(shape, "window")));
  }
  if (const int64_t count = number(shape, "delta_layers")) layers.push_back(fmt::format("{} gated delta", count));
  print_line("layers", fmt::to_string(fmt::join(layers, ", ")));
  print_line("sizes", fmt::format("hidden {}, {} query and {} KV heads of {}, vocabulary {}",
                                  number(shape, "hidden_size"), number(shape, "heads"), number(shape, "kv_heads"),
                                  number(shape, "head_dim"), number(shape, "vocab_size")));
  if (number(shape, "experts") == 0) return;
  print_line("experts",
             fmt::format("{} of {} for each token{}", number(shape, "experts_per_token"), number(shape, "experts"),
                         shape["shared_expert"].get<bool>() ? ", and a shared one" : ""));
}

void print_memory(const Json& report) {
  const Json& memory = report["memory"];
  print_line("device", fmt::format("{}, dtype {}", text(report, "device"), text(report, "dtype")));
  print_line("weights", bytes(memory, "weights"));
  std::string cache = kibibytes(memory, "cache_per_token") + " a token";
  if (number(memory, "window_cache_per_token") > 0) {
    cache += fmt::format(", and {} for each token in the window", kibibytes(memory, "window_cache_per_token"));
  }
  if (number(memory, "state_per_sequence") > 0)
    cache += fmt::format(", and {} a sequence", bytes(memory, "state_per_sequence"));
  print_line("cache", cache);
  if (!report["problem"].is_null()) {
    print_line("problem", text(report, "problem"));
    return;
  }
  print_line("scratch", bytes(report, "scratch_bytes"));
  print_line("fits",
             fmt::format("a context of {} tokens (of the model's {}); {} tokens in up to {} sequences, in {}",
                         number(report, "max_model_len"), number(report["architecture"], "max_positions"),
                         number(report, "cache_tokens"), number(report, "max_num_seqs"), bytes(report, "cache_bytes")));
}

void print_matrices(const Json& rows) {
  constexpr std::string_view kRow = "{:<16}{:>9}{:>12}{:>12}  {}\n";
  fmt::print("\n");
  fmt::print(kRow, "format", "matrices", "stored", "in memory", "kernel");
  for (const Json& row : rows) {
    fmt::print(kRow, text(row, "format"), number(row, "count"), bytes(row, "stored_bytes"), bytes(row, "bytes"),
               text(row, "kernel"));
  }
}

}  // namespace

void run(const InspectCommand& command, const EngineOptions& options) {
  const Json report = inspect_model(options);
  if (command.json) {
    fmt::print("{}\n", to_text(report));
    return;
  }
  print_architecture(report);
  print_memory(report);
  print_matrices(report["matrices"]);
}

}  // namespace isobit
