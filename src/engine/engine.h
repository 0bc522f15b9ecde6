// The public API, with options.h and request.h. Front ends include nothing else of the engine. Every method may be
// called from any thread, and bad input raises Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "engine/options.h"
#include "engine/request.h"

namespace isobit {

// What a token costs at the least, for putting a speed beside the hardware's limits.
struct ModelCost {
  double weight_bytes = 0;         // read once in a step
  double expert_bytes = 0;         // of all routed experts, of which a step reads those that its tokens choose
  double kv_bytes_per_token = 0;   // read for each token of context
  double state_bytes = 0;          // read and written for each sequence in a step
  double flops_per_token = 0;      // in the layers' matmuls
  double flops_per_key = 0;        // in attention, for each pair of a token and a key that it sees
  double flops_per_logit_row = 0;  // in the output head
  // Windowed layers are left out of the figures for a token of context and for a key, and have their own.
  int window = 0;
  double window_kv_bytes_per_token = 0;
  double window_flops_per_key = 0;
};

struct EngineInfo {
  std::string model_name;  // as served
  std::string family;
  std::string weight_formats;  // "BF16", or "BF16, F32"
  std::string dtype;
  std::string kv_cache_dtype;  // "auto" or "fp8"
  std::string device;
  bool on_gpu = false;
  int vocab_size = 0;
  int max_model_len = 0;
  int max_num_seqs = 0;
  int64_t cache_tokens = 0;
  size_t weight_bytes = 0;
  size_t cache_bytes = 0;
  bool prefix_caching = false;
  int expert_layers = 0;  // 0 unless the model is a mixture of experts
  int experts = 0;
  int experts_per_token = 0;
  bool has_tokenizer = false;
  SamplingParams default_sampling;   // the checkpoint's recommendations; start each request from these
  std::vector<std::string> notices;  // for the user, at start-up
  ModelCost cost;
};

struct EngineStats {
  int running = 0;
  int waiting = 0;
  double cache_usage = 0;  // 0 to 1; what is only kept for later requests counts as free
  int64_t steps = 0;
  int64_t graph_replays = 0;
  int64_t preemptions = 0;
  int64_t prompt_tokens = 0;  // of the requests that have started, once however many choices they have
  int64_t cached_tokens = 0;  // those of them that were found in the prefix cache
  int64_t generated_tokens = 0;
  int64_t computed_tokens = 0;  // rows of all steps, recomputed ones included
  bool healthy = true;          // false once the device has failed
};

using RequestId = int64_t;
// Runs on the engine's thread, so it must be quick and must not throw.
using OutputCallback = std::function<void(Output)>;

class Engine {
 public:
  // Downloads and loads the model.
  explicit Engine(const EngineOptions& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // Aborts what is still running.
  ~Engine();

  const EngineInfo& info() const;
  EngineStats stats() const;

  // Text. These fail if the model has no tokenizer.

  // Adds the tokens that the tokenizer puts around a text, such as BOS, if `add_special_tokens`.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens = true) const;
  // `variables` are the template's: messages, add_generation_prompt, tools, enable_thinking and so on.
  std::vector<int32_t> encode_chat(const Json& variables) const;
  // Valid UTF-8, special tokens included.
  std::string decode(std::span<const int32_t> ids) const;
  // Perhaps only part of a character. Empty for a spare id.
  std::string token_bytes(int32_t id) const;

  // Generation.

  // Checks all the requests, then queues them together; `callbacks` has one for each. Returns their ids.
  // A constraint that has not been seen before is compiled here, which holds up only the caller.
  std::vector<RequestId> submit(std::vector<Request> requests, std::vector<OutputCallback> callbacks);
  RequestId submit(Request request, OutputCallback callback);
  // Ends the request's unfinished choices with kAbort. Does nothing if it has ended.
  void abort(RequestId id);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace isobit
