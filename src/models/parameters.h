// A model's parameters. They are declared first and loaded later, so that every name and shape, and the memory needed,
// is known before any read.
#pragma once

#include <deque>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "ops/backend.h"

namespace isobit {

struct ModelOptions {
  bool fp8_cache = false;
};

struct Linear {
  WeightSource source;
  std::unique_ptr<Weight> weight;  // once loaded
  const float* bias = nullptr;
};

struct Mlp {
  const Linear* gate_up = nullptr;
  const Linear* down = nullptr;
};

class Parameters {
 public:
  explicit Parameters(Backend& backend) : backend_(backend) {}

  const Linear& declare(WeightSource source, const float* bias = nullptr);
  // Will hold the parts' values end to end, plus `offset`.
  const float* declare_floats(std::vector<StoredTensor> parts, float offset = 0);
  void load(Checkpoint& checkpoint);

  const double* upload(const std::vector<double>& values);

  const std::deque<Linear>& linears() const { return linears_; }
  // Of the matrices, in the back end's memory.
  size_t bytes() const;
  std::set<std::string_view> formats() const;

 private:
  struct Floats {
    std::vector<StoredTensor> parts;
    float offset;
    Buffer memory;
  };

  Backend& backend_;
  std::deque<Linear> linears_;
  std::vector<Floats> floats_;
  std::vector<Buffer> uploads_;
};

size_t stored_bytes(const Linear& linear);

// The tensors under one prefix of the checkpoint's names.
class Scope {
 public:
  struct Part {
    std::string name;
    int outputs;
  };
  enum class Bias : bool { kAbsent, kPresent };

  Scope(Checkpoint& checkpoint, Parameters& parameters, const ModelOptions& options)
      : checkpoint_(&checkpoint), parameters_(&parameters), options_(options) {}

  Scope operator/(const std::string& name) const;
  const ModelConfig& config() const { return checkpoint_->config(); }
  const ModelOptions& options() const { return options_; }

  // One matmul for several modules that share an input.
  const Linear& linear(const std::vector<Part>& parts, int inputs, Bias bias = Bias::kAbsent) const;
  // The same, in float32 whatever the dtype.
  const Linear& exact_linear(const std::vector<Part>& parts, int inputs) const;
  Mlp mlp(int width) const;
  // The MLPs named "0", "1" and so on.
  Mlp experts(int count, int width) const;
  Norm norm(const std::string& name, int size) const;
  const float* floats(const std::string& name, std::vector<int64_t> shape) const;

 private:
  std::vector<StoredTensor> matrices(const std::vector<Part>& parts, int inputs) const;
  Mlp declare_mlp(const std::vector<Scope>& scopes, int width, int experts) const;

  Checkpoint* checkpoint_;
  Parameters* parameters_;
  ModelOptions options_;
  std::string prefix_;
};

}  // namespace isobit
