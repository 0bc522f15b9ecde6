#include "models/parameters.h"

#include <algorithm>
#include <iterator>
#include <tuple>

#include "base/error.h"
#include "base/sizes.h"

namespace isobit {
namespace {

// One kernel runs all of a layer's experts.
void require_alike(const WeightSource& experts) {
  const auto storage = [](const StoredTensor& part) {
    return std::tuple(part.format.index(), part.scales.tile_rows, part.scales.tile_columns);
  };
  for (size_t i = 0; i < experts.parts.size(); ++i) {
    const StoredTensor& part = experts.parts[i];
    const StoredTensor& first = experts.parts[i % experts.parts_of(0).size()];
    require(storage(part) == storage(first),
            "{} ({}) is stored unlike {} ({}); use a checkpoint that quantizes a layer's experts alike", part.name,
            format_name(part.format), first.name, format_name(first.format));
  }
}

}  // namespace

const Linear& Parameters::declare(WeightSource source, const float* bias) {
  return linears_.emplace_back(Linear{.source = std::move(source), .bias = bias});
}

const float* Parameters::declare_floats(std::vector<StoredTensor> parts, float offset) {
  size_t count = 0;
  for (const StoredTensor& part : parts) count += checked_product(part.shape, part.name);
  floats_.push_back({std::move(parts), offset, backend_.allocate(sizeof(float) * count)});
  return reinterpret_cast<const float*>(floats_.back().memory.get());
}

void Parameters::load(Checkpoint& checkpoint) {
  for (auto& [parts, offset, memory] : floats_) {
    std::vector<float> values;
    for (StoredTensor& part : parts) {
      checkpoint.read(part);
      for (const float value : part.decode()) values.push_back(value + offset);
      checkpoint.release(part);
    }
    backend_.copy(memory.get(), values.data(), sizeof(float) * values.size());
    backend_.fence()();
  }
  for (Linear& linear : linears_) {
    for (StoredTensor& part : linear.source.parts) checkpoint.read(part);
    linear.weight = backend_.pack(linear.source);
    for (const StoredTensor& part : linear.source.parts) checkpoint.release(part);
  }
}

const double* Parameters::upload(const std::vector<double>& values) {
  std::byte* data = uploads_.emplace_back(backend_.allocate(sizeof(double) * values.size())).get();
  backend_.copy(data, values.data(), sizeof(double) * values.size());
  backend_.fence()();
  return reinterpret_cast<const double*>(data);
}

size_t stored_bytes(const Linear& linear) {
  size_t total = 0;
  for (const StoredTensor& part : linear.source.parts)
    total += part.bytes.size() + sizeof(float) * part.scales.values.size();
  return total;
}

size_t Parameters::bytes() const {
  size_t total = 0;
  for (const Linear& linear : linears_) total += backend_.plan(linear.source).bytes;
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

std::vector<StoredTensor> Scope::matrices(const std::vector<Part>& parts, int inputs) const {
  std::vector<StoredTensor> tensors;
  tensors.reserve(parts.size());
  for (const Part& part : parts) {
    tensors.push_back(checkpoint_->tensor(prefix_ + part.name + ".weight", {part.outputs, inputs}));
  }
  return tensors;
}

const Linear& Scope::linear(const std::vector<Part>& parts, int inputs, Bias bias) const {
  WeightSource source{.parts = matrices(parts, inputs)};
  if (bias == Bias::kAbsent) return parameters_->declare(std::move(source));
  std::vector<StoredTensor> biases;
  biases.reserve(parts.size());
  for (const Part& part : parts) biases.push_back(checkpoint_->tensor(prefix_ + part.name + ".bias", {part.outputs}));
  return parameters_->declare(std::move(source), parameters_->declare_floats(std::move(biases)));
}

const Linear& Scope::exact_linear(const std::vector<Part>& parts, int inputs) const {
  return parameters_->declare({.parts = matrices(parts, inputs), .exact = true});
}

Mlp Scope::declare_mlp(const std::vector<Scope>& scopes, int width, int experts) const {
  const int hidden = config().hidden_size;
  WeightSource gate_up{.join = WeightSource::Join::kGateUp,
                       .activation = config().gelu ? Activation::kGeluTanh : Activation::kSilu,
                       .experts = experts};
  WeightSource down{.experts = experts};
  for (const Scope& scope : scopes) {
    std::ranges::move(scope.matrices({{"gate_proj", width}, {"up_proj", width}}, hidden),
                      std::back_inserter(gate_up.parts));
    std::ranges::move(scope.matrices({{"down_proj", hidden}}, width), std::back_inserter(down.parts));
  }
  require_alike(gate_up);
  require_alike(down);
  return {&parameters_->declare(std::move(gate_up)), &parameters_->declare(std::move(down))};
}

Mlp Scope::mlp(int width) const { return declare_mlp({*this}, width, 0); }

Mlp Scope::experts(int count, int width) const {
  std::vector<Scope> scopes;
  scopes.reserve(count);
  for (int expert = 0; expert < count; ++expert) scopes.push_back(*this / std::to_string(expert));
  return declare_mlp(scopes, width, count);
}

Norm Scope::norm(const std::string& name, int size) const {
  return {parameters_->declare_floats({checkpoint_->tensor(prefix_ + name + ".weight", {size})}, config().norm_offset),
          config().norm_epsilon};
}

const float* Scope::floats(const std::string& name, std::vector<int64_t> shape) const {
  return parameters_->declare_floats({checkpoint_->tensor(prefix_ + name, std::move(shape))});
}

}  // namespace isobit
