#include "engine/runner.h"

#include <algorithm>

#include "base/sizes.h"

namespace isobit {
namespace {

// Scoring a long prompt goes through the output head this many rows at a time.
constexpr int kLogitRows = 256;
// A row has at most an edit for each token. Steps with more edits than this many such rows take several rounds.
constexpr size_t kFullyEditedRows = 4;

constexpr std::array<StateKind, kStoreCount> kStateKinds = {StateKind::kPage, StateKind::kWindowPage, StateKind::kSlot};

// A fork is sampled from another sequence's row.
int most_samples(const StepLimits& limits) { return limits.rows + limits.spans; }

size_t logit_bytes(const StepLimits& limits, int vocab_size) {
  return sizeof(float) * std::min(kLogitRows, most_samples(limits)) * vocab_size;
}

size_t table_bytes(const StepLimits& limits) {
  return Parcel::room_for<int32_t>(size_t{1} * limits.spans * ceil_div(limits.context, kPageTokens));
}

size_t step_bytes(const StepLimits& limits) {
  return Parcel::room_for<Token>(limits.rows) + Parcel::room_for<Span>(limits.spans) +
         Parcel::room_for<int32_t>(most_samples(limits)) + Parcel::room_for<SampleRequest>(most_samples(limits)) +
         table_bytes(limits);
}

size_t steering_bytes(const StepLimits& limits, int vocab_size) {
  return Parcel::room_for<SampleRequest>(kLogitRows) + Parcel::room_for<LogitEdit>(kFullyEditedRows * vocab_size) +
         Parcel::room_for<uint32_t>(size_t{1} * std::min(kLogitRows, limits.spans) * mask_words(vocab_size));
}

size_t expert_count(const RoutingShape& routing, size_t rows) { return rows * routing.layers * routing.top_k; }

template <typename T>
T* as(const Buffer& buffer) {
  return reinterpret_cast<T*>(buffer.get());
}

}  // namespace

size_t Runner::bytes_needed(const StepLimits& limits, int vocab_size) {
  return logit_bytes(limits, vocab_size) + step_bytes(limits) + table_bytes(limits) +
         steering_bytes(limits, vocab_size) + sizeof(Sample) * most_samples(limits);
}

Runner::Runner(Backend& backend, const Model& model, const RunnerSettings& settings)
    : backend_(backend),
      model_(model),
      settings_(settings),
      step_inputs_(backend, step_bytes(settings.limits)),
      steering_(backend, steering_bytes(settings.limits, settings.vocab_size)),
      last_sampled_(backend.allocate(sizeof(int32_t) * settings.counts.slots)),
      logits_(backend.allocate(logit_bytes(settings.limits, settings.vocab_size))),
      samples_(backend.allocate(sizeof(Sample) * most_samples(settings.limits))) {
  if (settings.counts.window_pages > 0) window_pages_.emplace(backend, table_bytes(settings.limits));
  const size_t expert_bytes = sizeof(int32_t) * expert_count(routing(), settings.limits.rows);
  for (const int side : {0, 1}) {
    host_samples_[side] = backend.allocate_staging(sizeof(Sample) * most_samples(settings.limits));
    if (expert_bytes > 0) host_experts_[side] = backend.allocate_staging(expert_bytes);
  }
}

void Runner::forward(const Batch& batch) {
  side_ ^= 1;
  for (const Copy& copy : batch.copies) model_.copy_state(kStateKinds[copy.store], copy.to, copy.from);
  const int32_t* window_pages = window_pages_ ? std::get<0>(window_pages_->send(side_, batch.window_pages)) : nullptr;
  // Pages go last: the other arrays' sizes, and so all the addresses, are the same each time a graph is replayed.
  const auto [tokens, spans, sampled_rows, requests, pages] =
      step_inputs_.send(side_, batch.tokens, batch.spans, batch.sampled_rows, batch.requests, batch.pages);
  const Step step{.tokens = tokens,
                  .spans = spans,
                  .pages = pages,
                  .rows = static_cast<int>(batch.tokens.size()),
                  .generated_rows = batch.generated_rows,
                  .generated_spans = batch.generated_spans,
                  .prompt_spans = std::span(batch.spans).subspan(batch.generated_spans)};
  const int samples = static_cast<int>(batch.requests.size());
  sampled_rows_ = sampled_rows;
  requests_ = requests;
  has_logits_ = samples > 0 && samples <= kLogitRows;

  const auto run = [this, step, window_pages, rows = sampled_rows_, with_logits = has_logits_, samples] {
    model_.forward(step, as<int32_t>(last_sampled_), window_pages);
    if (with_logits) model_.logits(rows, logit_rows(0, samples));
  };
  if (!settings_.uses_graphs || step.rows != step.generated_spans || step.rows != samples) {
    run();
    return;
  }
  std::function<void()>& graph = graphs_[step.rows];
  if (!graph) graph = backend_.capture(run);
  graph();
  ++graph_replays_;
}

std::function<StepResults()> Runner::sample(const Batch& batch) {
  bool has_sent_steering = false;
  for (Group group = group_after({}, batch); group.count > 0; group = group_after(group, batch)) {
    const Matrix logits = logit_rows(has_logits_ ? group.first : 0, group.count);
    if (!has_logits_) model_.logits(sampled_rows_ + group.first, logits);
    Sampling sampling{.requests = requests_ + group.first,
                      .samples = as<Sample>(samples_) + group.first,
                      .last_sampled = as<int32_t>(last_sampled_)};
    if (group.edits + group.mask_words > 0) {
      if (std::exchange(has_sent_steering, true)) backend_.fence()();  // The staging memory is still in use.
      send_steering(group, batch, sampling);
    }
    backend_.sample(logits, sampling);
  }

  const std::span samples(as<Sample>(host_samples_[side_]), batch.requests.size());
  const std::span experts(as<int32_t>(host_experts_[side_]),
                          batch.logged_spans.empty() ? 0 : expert_count(routing(), batch.tokens.size()));
  if (!samples.empty()) backend_.copy(samples.data(), samples_.get(), samples.size_bytes());
  if (!experts.empty()) backend_.copy(experts.data(), model_.chosen_experts(), experts.size_bytes());
  return [results = StepResults{samples, experts}, wait = backend_.fence()] {
    wait();
    return results;
  };
}

Runner::Group Runner::group_after(const Group& last, const Batch& batch) const {
  Group group{.first = last.first + last.count,
              .first_edit = last.first_edit + last.edits,
              .first_mask_word = last.first_mask_word + last.mask_words};
  for (const SampleRequest& request : std::span(batch.requests).subspan(group.first)) {
    if (group.count == kLogitRows || group.edits + request.edits > kFullyEditedRows * settings_.vocab_size) break;
    ++group.count;
    group.edits += request.edits;
    if (request.mask != kNoMask) group.mask_words += mask_words(settings_.vocab_size);
  }
  return group;
}

void Runner::send_steering(const Group& group, const Batch& batch, Sampling& sampling) {
  const auto first = batch.requests.begin() + group.first;
  std::vector<SampleRequest> requests(first, first + group.count);
  for (SampleRequest& request : requests) {
    if (request.edits > 0) request.first_edit -= static_cast<int32_t>(group.first_edit);
    if (request.mask != kNoMask) request.mask -= static_cast<int32_t>(group.first_mask_word);
  }
  std::tie(sampling.requests, sampling.edits, sampling.masks) =
      steering_.send(side_, requests, std::span(batch.edits).subspan(group.first_edit, group.edits),
                     std::span(batch.masks).subspan(group.first_mask_word, group.mask_words));
}

Matrix Runner::logit_rows(int first, int count) const {
  return {as<float>(logits_) + int64_t{first} * settings_.vocab_size, count, settings_.vocab_size};
}

}  // namespace isobit
