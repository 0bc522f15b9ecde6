#include "server/metrics.h"

#include <prometheus/histogram.h>
#include <prometheus/text_serializer.h>

#include <array>
#include <atomic>
#include <utility>
#include <vector>

#include "server/wording.h"

namespace isobit {
namespace {

using prometheus::ClientMetric;
using prometheus::Histogram;
using prometheus::MetricType;

constexpr std::array kFinishReasons = {FinishReason::kStop, FinishReason::kLength, FinishReason::kAbort,
                                       FinishReason::kError};

Histogram::BucketBoundaries seconds() {
  return {0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5,
          0.75,  1,      1.5,   2.5,    5,    7.5,   10,   20,   40,   80,    160, 320,  640,  2560};
}

Histogram::BucketBoundaries tokens() {
  return {1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5};
}

double between(Metrics::Clock::time_point start, Metrics::Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

}  // namespace

struct Metrics::Parts {
  Histogram first_token{seconds()};
  Histogram between_tokens{seconds()};
  Histogram mean_between_tokens{seconds()};
  Histogram queued{seconds()};
  Histogram prefill{seconds()};
  Histogram decode{seconds()};
  Histogram whole{seconds()};
  Histogram prompt_tokens{tokens()};
  Histogram generated_tokens{tokens()};
  std::array<std::atomic<int64_t>, kFinishReasons.size()> finished{};
};

Metrics::Metrics() : parts_(std::make_unique<Parts>()) {}

Metrics::~Metrics() = default;

void Metrics::record(const Output& news, Timeline& timeline) {
  Parts& parts = *parts_;
  const Clock::time_point now = Clock::now();
  if (!news.tokens.empty()) {
    if (timeline.generated_tokens == 0) {
      timeline.first_token = now;
      parts.first_token.Observe(between(timeline.arrived, now));
      parts.queued.Observe(news.queued_seconds);
      parts.prefill.Observe(between(timeline.arrived, now) - news.queued_seconds);
    } else {
      parts.between_tokens.Observe(between(timeline.last_token, now));
    }
    timeline.last_token = now;
    timeline.generated_tokens += static_cast<int>(news.tokens.size());
  }
  if (!news.finish) return;
  ++parts.finished.at(static_cast<size_t>(*news.finish));
  parts.whole.Observe(between(timeline.arrived, now));
  parts.prompt_tokens.Observe(timeline.prompt_tokens);
  parts.generated_tokens.Observe(timeline.generated_tokens);
  const double decoding = between(timeline.first_token, timeline.last_token);
  parts.decode.Observe(decoding);
  if (timeline.generated_tokens > 1) parts.mean_between_tokens.Observe(decoding / (timeline.generated_tokens - 1));
}

std::string Metrics::to_text(const EngineInfo& info, const EngineStats& stats) const {
  const std::vector<ClientMetric::Label> labels = {{"engine", "0"}, {"model_name", info.model_name}};
  std::vector<prometheus::MetricFamily> families;
  const auto add = [&](const char* name, const char* help, MetricType type, ClientMetric metric) {
    metric.label.insert(metric.label.end(), labels.begin(), labels.end());
    const std::string full_name = std::string("vllm:") + name;
    if (families.empty() || families.back().name != full_name) families.push_back({full_name, help, type});
    families.back().metric.push_back(std::move(metric));
  };
  const auto gauge = [&](const char* name, const char* help, double value) {
    add(name, help, MetricType::Gauge, {.gauge = {value}});
  };
  const auto counter = [&](const char* name, const char* help, int64_t value) {
    add(name, help, MetricType::Counter, {.counter = {static_cast<double>(value)}});
  };
  const auto histogram = [&](const char* name, const char* help, const Histogram& values) {
    add(name, help, MetricType::Histogram, values.Collect());
  };

  gauge("num_requests_running", "Sequences that are running.", stats.running);
  gauge("num_requests_waiting", "Sequences that are queued.", stats.waiting);
  gauge("kv_cache_usage_perc", "Share of the cache in use, from 0 to 1.", stats.cache_usage);
  gauge("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", stats.cache_usage);
  counter("prompt_tokens_total", "Prompt tokens, cached ones included.", stats.prompt_tokens);
  counter("generation_tokens_total", "Generated tokens.", stats.generated_tokens);
  counter("num_preemptions_total", "Times that a sequence gave up its cache.", stats.preemptions);
  counter("prefix_cache_queries_total", "Tokens looked up in the prefix cache.",
          info.prefix_caching ? stats.prompt_tokens : 0);
  counter("prefix_cache_hits_total", "Tokens found in the prefix cache.", stats.cached_tokens);
  for (const FinishReason reason : kFinishReasons) {
    add("request_success_total", "Finished sequences.", MetricType::Counter,
        {.label = {{"finished_reason", std::string(finish_name(reason))}},
         .counter = {static_cast<double>(parts_->finished.at(static_cast<size_t>(reason)))}});
  }
  histogram("time_to_first_token_seconds", "From arrival to the first token.", parts_->first_token);
  histogram("inter_token_latency_seconds", "From one token to the next.", parts_->between_tokens);
  histogram("request_time_per_output_token_seconds", "A sequence's mean time between tokens.",
            parts_->mean_between_tokens);
  histogram("request_queue_time_seconds", "Waiting for the first step.", parts_->queued);
  histogram("request_prefill_time_seconds", "The time to the first token, less the time queued.", parts_->prefill);
  histogram("request_decode_time_seconds", "From the first token to the last.", parts_->decode);
  histogram("e2e_request_latency_seconds", "From arrival to the end.", parts_->whole);
  histogram("request_prompt_tokens", "A finished sequence's prompt tokens.", parts_->prompt_tokens);
  histogram("request_generation_tokens", "A finished sequence's generated tokens.", parts_->generated_tokens);
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace isobit
