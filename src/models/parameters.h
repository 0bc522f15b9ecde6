// A model's parameters. Matrices are declared first and loaded later, so that every name and shape, and the memory
// needed, is known before any large read.
#pragma once

#include <deque>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "ops/backend.h"

namespace isobit {

struct Linear {
  WeightSource source;
  std::unique_ptr<Weight> weight;  // once loaded
  const float* bias = nullptr;
};

class Parameters {
 public:
  explicit Parameters(Backend& backend) : backend_(backend) {}

  const Linear& declare(WeightSource source, const float* bias);
  void load(Checkpoint& checkpoint);

  template <typename T>
  const T* upload(const std::vector<T>& values) {
    return reinterpret_cast<const T*>(upload_bytes(std::as_bytes(std::span(values))));
  }

  // Of the matrices, as stored.
  size_t bytes() const;
  int64_t count() const;
  std::set<std::string_view> formats() const;

 private:
  const std::byte* upload_bytes(std::span<const std::byte> bytes);

  Backend& backend_;
  std::deque<Linear> linears_;
  std::vector<Buffer> vectors_;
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

  // `norm_offset` is added to the scale of each norm().
  Scope(Checkpoint& checkpoint, Parameters& parameters, float norm_offset)
      : checkpoint_(&checkpoint), parameters_(&parameters), norm_offset_(norm_offset) {}

  Scope operator/(const std::string& name) const;
  const ModelConfig& config() const { return checkpoint_->config(); }

  // One matmul for several modules that share an input.
  const Linear& linear(const std::vector<Part>& parts, int inputs, Bias bias = Bias::kAbsent) const;
  const Linear& gate_up(const Part& gate, const Part& up, int inputs) const;
  Norm norm(const std::string& name, int size) const;
  const float* floats(const std::string& name, std::vector<int64_t> shape) const;

 private:
  std::vector<float> decode(const std::string& name, std::vector<int64_t> shape) const;
  StoredTensor matrix(const Part& part, int inputs) const;

  Checkpoint* checkpoint_;
  Parameters* parameters_;
  float norm_offset_;
  std::string prefix_;
};

}  // namespace isobit
