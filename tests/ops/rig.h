// Puts data on a back end and reads it back, for the ops' tests and benchmarks.
#pragma once

#include <deque>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "ops/backend.h"

namespace isobit::testing {

using Floats = std::vector<float>;

Floats normal_values(size_t count, uint64_t seed, float deviation = 1, float mean = 0);

// Consecutive tokens of one sequence, for Rig::step.
struct SpanPlan {
  int position;
  int rows;
  int slot;
  std::vector<int32_t> pages;
  bool generated;
};

class Rig {
 public:
  explicit Rig(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

  Backend& ops() { return *backend_; }

  // Full of NaNs, and followed by a guard that guards_intact checks.
  std::byte* poisoned(size_t bytes);
  bool guards_intact();

  template <typename T>
  T* upload(const std::vector<T>& values) {
    auto* data = reinterpret_cast<T*>(poisoned(values.size() * sizeof(T)));
    copy(data, values.data(), values.size() * sizeof(T));
    return data;
  }

  template <typename T>
  std::vector<T> download(const T* data, size_t count) {
    std::vector<T> values(count);
    copy(values.data(), data, count * sizeof(T));
    return values;
  }

  Matrix matrix(int rows, int columns);
  Matrix matrix(const Floats& values, int columns);
  Floats read(Matrix matrix) { return download(matrix.data, size_t{1} * matrix.rows * matrix.columns); }

  StoredTensor random_matrix(int rows, int columns, const Format& format, uint64_t seed, float deviation);

  Operand operand(int rows, const Weight& consumer);
  Operand operand(const Floats& values, const Weight& consumer);
  // Operands are opaque, so a test reads one by multiplying it by this weight.
  std::unique_ptr<Weight> identity(int columns);
  Floats product(Operand x, const Weight& weight);

  // Generated spans must come first. Token ids are 0 unless given.
  Step step(const std::vector<SpanPlan>& plans, const std::vector<int32_t>& ids = {});

 private:
  void copy(void* to, const void* from, size_t bytes);

  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
  std::vector<const std::byte*> guards_;
  std::deque<std::vector<std::byte>> stored_bytes_;
  std::deque<std::vector<Span>> prompt_spans_;
};

}  // namespace isobit::testing
