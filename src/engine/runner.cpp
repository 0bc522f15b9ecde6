#include "engine/runner.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/sizes.h"

namespace isobit {
namespace {

// Scoring a long prompt goes through the output head this many rows at a time.
constexpr int kLogitRows = 256;

size_t logit_bytes(const StepLimits& limits, int vocab_size) {
  return sizeof(float) * std::min(kLogitRows, limits.rows) * vocab_size;
}

size_t step_bytes(const StepLimits& limits) {
  const size_t pages = size_t{1} * limits.spans * ceil_div(limits.context, kPageTokens);
  return sizeof(Token) * limits.rows + sizeof(Span) * limits.spans + sizeof(int32_t) * pages + 3 * kAlignment;
}

size_t sampling_bytes(const StepLimits& limits, int vocab_size) {
  return (sizeof(int32_t) + sizeof(SampleRequest)) * limits.rows + sizeof(LogitEdit) * vocab_size;
}

template <typename T>
T* as(const Buffer& buffer) {
  return reinterpret_cast<T*>(buffer.get());
}

}  // namespace

Runner::Parcel::Parcel(Backend& backend, size_t capacity) : backend_(backend) { reserve(capacity); }

void Runner::Parcel::reserve(size_t capacity) {
  backend_.fence()();
  capacity_ = capacity;
  device_ = backend_.allocate(capacity);
  for (Buffer& buffer : host_) buffer = backend_.allocate_staging(capacity);
}

template <typename... Arrays>
auto Runner::Parcel::send(int side, const Arrays&... arrays) {
  const auto padded = [](const auto& array) { return round_up(std::span(array).size_bytes(), kAlignment); };
  if (const size_t needed = (padded(arrays) + ...); needed > capacity_) reserve(2 * needed);
  size_t used = 0;
  const auto put = [&]<typename T>(const std::vector<T>& array) {
    const size_t offset = std::exchange(used, used + padded(array));
    std::ranges::copy(array, reinterpret_cast<T*>(host_[side].get() + offset));
    return reinterpret_cast<T*>(device_.get() + offset);
  };
  const std::tuple addresses{put(arrays)...};
  backend_.copy(device_.get(), host_[side].get(), used);
  return addresses;
}

size_t Runner::bytes_needed(const StepLimits& limits, int vocab_size) {
  return logit_bytes(limits, vocab_size) + step_bytes(limits) + sampling_bytes(limits, vocab_size) +
         sizeof(Sample) * limits.rows;
}

Runner::Runner(Backend& backend, const Model& model, const RunnerSettings& settings)
    : backend_(backend),
      model_(model),
      settings_(settings),
      step_inputs_(backend, step_bytes(settings.limits)),
      sampling_inputs_(backend, sampling_bytes(settings.limits, settings.vocab_size)),
      last_sampled_(backend.allocate(sizeof(int32_t) * settings.limits.spans)),
      logits_(backend.allocate(logit_bytes(settings.limits, settings.vocab_size))),
      samples_(backend.allocate(sizeof(Sample) * settings.limits.rows)) {
  for (Buffer& buffer : host_samples_) buffer = backend.allocate_staging(sizeof(Sample) * settings.limits.rows);
}

Runner::Results Runner::launch(const Batch& batch) {
  side_ ^= 1;
  forward(batch);
  sample(batch);
  const std::span samples(as<Sample>(host_samples_[side_]), batch.requests.size());
  backend_.copy(samples.data(), samples_.get(), samples.size_bytes());
  return [samples, wait = backend_.fence()] {
    wait();
    return samples;
  };
}

void Runner::forward(const Batch& batch) {
  // Pages go last: the other arrays' sizes, and so all three addresses, are the same each time a graph is replayed.
  const auto [tokens, spans, pages] = step_inputs_.send(side_, batch.tokens, batch.spans, batch.pages);
  const Step step{.tokens = tokens,
                  .spans = spans,
                  .pages = pages,
                  .rows = static_cast<int>(batch.tokens.size()),
                  .generated_rows = batch.generated_rows,
                  .generated_spans = batch.generated_spans,
                  .prompt_spans = std::span(batch.spans).subspan(batch.generated_spans)};
  const auto run = [this, step] { model_.forward(step, as<int32_t>(last_sampled_)); };
  if (!settings_.uses_graphs || step.rows != step.generated_spans) {
    run();
    return;
  }
  std::function<void()>& graph = graphs_[step.rows];
  if (!graph) graph = backend_.capture(run);
  graph();
  ++graph_replays_;
}

void Runner::sample(const Batch& batch) {
  const auto [rows, requests, edits] = sampling_inputs_.send(side_, batch.sampled_rows, batch.requests, batch.edits);
  const int count = static_cast<int>(batch.requests.size());
  for (int first = 0; first < count; first += kLogitRows) {
    const Matrix logits{as<float>(logits_), std::min(kLogitRows, count - first), settings_.vocab_size};
    model_.logits(rows + first, logits);
    backend_.sample(logits, {requests + first, edits, as<Sample>(samples_) + first, as<int32_t>(last_sampled_)});
  }
}

}  // namespace isobit
