// Puts steps on the device and brings their samples back, without making the device wait for the host. A plain decode
// step is one copy in, one graph, the sampling op and one copy out.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <span>

#include "engine/batch.h"
#include "engine/parcel.h"
#include "models/model.h"

namespace isobit {

struct RunnerSettings {
  StepLimits limits;
  StateCounts counts;
  int vocab_size;
  bool uses_graphs;
};

// These last until the second step after theirs is launched.
struct StepResults {
  std::span<const Sample> samples;
  std::span<const int32_t> chosen_experts;  // as Model::chosen_experts, if the batch has logged spans
};

class Runner {
 public:
  // On the device, apart from a few bytes for each slot.
  static size_t bytes_needed(const StepLimits& limits, int vocab_size);

  Runner(Backend& backend, const Model& model, const RunnerSettings& settings);

  // Launches a step, up to its sampling. At most one earlier step may be unfinished.
  void forward(const Batch& batch);
  // Launches the rest, and returns a function that waits for it.
  std::function<StepResults()> sample(const Batch& batch);

  const RunnerSettings& settings() const { return settings_; }
  const RoutingShape& routing() const { return model_.routing(); }
  int64_t graph_replays() const { return graph_replays_; }

 private:
  // Requests that are sampled together, with as many edits and masks as there is room for.
  struct Group {
    int first = 0;
    int count = 0;
    size_t first_edit = 0;
    size_t edits = 0;
    size_t first_mask_word = 0;
    size_t mask_words = 0;
  };

  Group group_after(const Group& last, const Batch& batch) const;
  void send_steering(const Group& group, const Batch& batch, Sampling& sampling);
  Matrix logit_rows(int first, int count) const;

  Backend& backend_;
  const Model& model_;
  RunnerSettings settings_;
  Parcel step_inputs_;
  std::optional<Parcel> window_pages_;
  Parcel steering_;
  Buffer last_sampled_;
  Buffer logits_;
  Buffer samples_;
  std::array<Buffer, 2> host_samples_;
  std::array<Buffer, 2> host_experts_;
  // By the number of sequences. Capturing each size when it first comes costs less than padding every step.
  std::map<int, std::function<void()>> graphs_;
  int64_t graph_replays_ = 0;

  // Of the step being launched.
  int side_ = 0;
  const int32_t* sampled_rows_ = nullptr;
  const SampleRequest* requests_ = nullptr;
  bool has_logits_ = false;
};

}  // namespace isobit
