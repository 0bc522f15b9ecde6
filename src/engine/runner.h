// Puts steps on the device and brings their samples back, without making the device wait for the host.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "models/model.h"

namespace isobit {

// A step and what to sample from it, on the host.
struct Batch {
  std::vector<Token> tokens;
  std::vector<Span> spans;
  std::vector<int32_t> pages;
  int generated_rows = 0;
  int generated_spans = 0;

  std::vector<int32_t> sampled_rows;
  std::vector<SampleRequest> requests;  // one for each of those rows
  std::vector<LogitEdit> edits;
};

struct RunnerSettings {
  StepLimits limits;
  int vocab_size;
  bool uses_graphs;
};

class Runner {
 public:
  // Waits for a step, and returns its samples. They last until the second launch after it.
  using Results = std::function<std::span<const Sample>()>;

  static size_t bytes_needed(const StepLimits& limits, int vocab_size);

  Runner(Backend& backend, const Model& model, const RunnerSettings& settings);

  // At most one earlier step may be unfinished.
  Results launch(const Batch& batch);

  int64_t graph_replays() const { return graph_replays_; }

 private:
  // Arrays that go to the device in one copy. The host's side is doubled, since the last copy may be pending.
  class Parcel {
   public:
    Parcel(Backend& backend, size_t capacity);

    // Starts again, with room for these arrays. Device addresses change only if the capacity has to grow.
    template <typename... Arrays>
    auto send(int side, const Arrays&... arrays);

   private:
    void reserve(size_t capacity);

    Backend& backend_;
    size_t capacity_ = 0;
    std::array<Buffer, 2> host_;
    Buffer device_;
  };

  void forward(const Batch& batch);
  void sample(const Batch& batch);

  Backend& backend_;
  const Model& model_;
  RunnerSettings settings_;
  int side_ = 0;
  Parcel step_inputs_;
  Parcel sampling_inputs_;
  Buffer last_sampled_;
  Buffer logits_;
  Buffer samples_;
  std::array<Buffer, 2> host_samples_;
  // By the number of sequences. Capturing each size when it first comes costs less than padding every step.
  std::map<int, std::function<void()>> graphs_;
  int64_t graph_replays_ = 0;
};

}  // namespace isobit
