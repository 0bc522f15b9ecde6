// Flags of vLLM and SGLang that have no option here. A flag leaves these lists when it is implemented.
#pragma once

#include <array>
#include <string_view>

namespace isobit {

// These cannot change a result, so they are accepted with a notice.
constexpr auto kIgnoredSwitches = std::to_array<std::string_view>({
    "--trust-remote-code",        "--disable-log-requests",
    "--disable-log-stats",        "--enable-log-requests",
    "--no-enable-log-requests",   "--disable-uvicorn-access-log",
    "--enable-chunked-prefill",   "--no-enable-chunked-prefill",
    "--async-scheduling",         "--disable-custom-all-reduce",
    "--enable-torch-compile",     "--enable-deterministic-inference",
    "--enable-metrics",           "--enable-sleep-mode",
    "--enable-auto-tool-choice",  "--enable-prompt-tokens-details",
    "--enable-cache-report",      "--enable-priority-scheduling",
    "--disable-overlap-schedule", "--skip-server-warmup",
});

constexpr auto kIgnoredOptions = std::to_array<std::string_view>({
    "--attention-backend",
    "--sampling-backend",
    "--swap-space",
    "--block-size",
    "--page-size",
    "--max-log-len",
    "--log-level",
    "--uvicorn-log-level",
    "--cuda-graph-max-bs",
    "--max-seq-len-to-capture",
    "--compilation-config",
    "--distributed-executor-backend",
    "--speculative-config",
    "--limit-mm-per-prompt",  // requests with images are refused
    "--allowed-media-domains",
    "--tool-call-parser",  // both formats are recognized from the chat template
    "--reasoning-parser",
    "--chat-template-content-format",
    "--guided-decoding-backend",
    "--grammar-backend",
    "--scheduling-policy",
    "--schedule-policy",
    "--schedule-conservativeness",
    "--max-prefill-tokens",
    "--stream-interval",
    "--watchdog-timeout",
    "--mm-processor-cache-gb",
});

// These would change results, so they are refused with any value but the harmless one.
struct UnimplementedFlag {
  std::string_view names;
  std::string_view harmless;
};

constexpr auto kUnimplementedFlags = std::to_array<UnimplementedFlag>({
    {"--tensor-parallel-size,--tp-size,--tp", "1"},
    {"--pipeline-parallel-size,--pp-size,--pp", "1"},
    {"--data-parallel-size,--dp-size,--dp", "1"},
    {"--tokenizer-mode", "auto"},
    {"--cpu-offload-gb", "0"},
    {"--quantization,-q", ""},
    {"--logits-processors", ""},
    {"--override-generation-config", ""},
    {"--enable-lora", ""},
    {"--lora-modules,--lora-paths", ""},
    {"--ssl-keyfile", ""},
    {"--ssl-certfile", ""},
});

}  // namespace isobit
