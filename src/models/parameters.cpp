#include "models/parameters.h"

#include <algorithm>
#include <iterator>

namespace isobit {

const Linear& Parameters::declare(WeightSource source, const float* bias) {
  return linears_.emplace_back(Linear{.source = std::move(source), .bias = bias});
}

void Parameters::load(Checkpoint& checkpoint) {
  for (Linear& linear : linears_) {
    linear.weight = backend_.pack(linear.source);
    for (const StoredTensor& part : linear.source.parts) checkpoint.release(part);
  }
}

const std::byte* Parameters::upload_bytes(std::span<const std::byte> bytes) {
  std::byte* data = vectors_.emplace_back(backend_.allocate(bytes.size())).get();
  backend_.copy(data, bytes.data(), bytes.size());
  backend_.fence()();
  return data;
}

size_t stored_bytes(const Linear& linear) {
  size_t total = 0;
  for (const StoredTensor& part : linear.source.parts) total += part.bytes.size();
  return total;
}

size_t Parameters::bytes() const {
  size_t total = 0;
  for (const Linear& linear : linears_) total += stored_bytes(linear);
  return total;
}

int64_t Parameters::count() const {
  int64_t total = 0;
  for (const Linear& linear : linears_) total += int64_t{linear.source.rows()} * linear.source.inputs();
  return total;
}

std::set<std::string_view> Parameters::formats() const {
  std::set<std::string_view> names;
  for (const Linear& linear : linears_) {
    for (const StoredTensor& part : linear.source.parts) names.insert(format_name(part.format));
  }
  return names;
}

Scope Scope::operator/(const std::string& name) const {
  Scope inner = *this;
  inner.prefix_ += name + ".";
  return inner;
}

std::vector<float> Scope::decode(const std::string& name, std::vector<int64_t> shape) const {
  return checkpoint_->tensor(prefix_ + name, std::move(shape)).decode();
}

StoredTensor Scope::matrix(const Part& part, int inputs) const {
  return checkpoint_->tensor(prefix_ + part.name + ".weight", {part.outputs, inputs});
}

const Linear& Scope::linear(const std::vector<Part>& parts, int inputs, Bias bias) const {
  WeightSource source;
  std::vector<float> biases;
  for (const Part& part : parts) {
    source.parts.push_back(matrix(part, inputs));
    if (bias == Bias::kPresent)
      std::ranges::copy(decode(part.name + ".bias", {part.outputs}), std::back_inserter(biases));
  }
  return parameters_->declare(std::move(source), biases.empty() ? nullptr : parameters_->upload(biases));
}

const Linear& Scope::gate_up(const Part& gate, const Part& up, int inputs) const {
  return parameters_->declare({{matrix(gate, inputs), matrix(up, inputs)}, WeightSource::Join::kGateUp}, nullptr);
}

Norm Scope::norm(const std::string& name, int size) const {
  std::vector<float> scale = decode(name + ".weight", {size});
  for (float& value : scale) value += norm_offset_;
  return {parameters_->upload(scale), config().norm_epsilon};
}

const float* Scope::floats(const std::string& name, std::vector<int64_t> shape) const {
  return parameters_->upload(decode(name, std::move(shape)));
}

}  // namespace isobit
