#include "checkpoint/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace isobit {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr double kSmallest = 1e-6;
constexpr double kLargest = 1e15;

double required_factor(const Fields& parameters, const char* key) {
  const auto value = parameters.number(key, kSmallest, kLargest);
  if (!value) fail("{}: the rope scaling needs the key {}", parameters.where(), key);
  return *value;
}

// transformers reads a zero in these keys as "not set".
double nonzero_or(const Fields& parameters, const char* key, double fallback) {
  const double value = parameters.number(key, 0, kLargest).value_or(0);
  return value > 0 ? value : fallback;
}

int trained_positions(const Fields& parameters, const ScaledRope& scaled) {
  return parameters.integer("original_max_position_embeddings", 1, kMaxPositions).value_or(scaled.max_positions);
}

// Every scaling slows each frequency by some share, from 0 (not at all) to 1 (by the whole factor).
double slowed(double frequency, double factor, double share) {
  return std::lerp(frequency, frequency / factor, std::clamp(share, 0.0, 1.0));
}

void extend(ScaledRope& scaled, double positions) {
  scaled.max_positions = static_cast<int>(std::clamp<double>(positions, scaled.max_positions, kMaxPositions));
}

void scale_linearly(const Fields& parameters, ScaledRope& scaled) {
  const double factor = required_factor(parameters, "factor");
  for (double& frequency : scaled.rope.frequencies) frequency /= factor;
  extend(scaled, trained_positions(parameters, scaled) * factor);
}

void scale_as_llama3(const Fields& parameters, ScaledRope& scaled) {
  const double factor = required_factor(parameters, "factor");
  const double few_turns = required_factor(parameters, "low_freq_factor");
  const double many_turns = required_factor(parameters, "high_freq_factor");
  require(few_turns < many_turns, "{}: low_freq_factor ({}) must be less than high_freq_factor ({})",
          parameters.where(), few_turns, many_turns);
  const int trained = trained_positions(parameters, scaled);
  for (double& frequency : scaled.rope.frequencies) {
    const double turns = trained * frequency / kTurn;
    frequency = slowed(frequency, factor, (many_turns - turns) / (many_turns - few_turns));
  }
}

double yarn_amplitude(const Fields& parameters, double factor) {
  const auto gain = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const double weight = nonzero_or(parameters, "mscale", 0);
  const double shared_weight = nonzero_or(parameters, "mscale_all_dim", 0);
  const double implied = weight > 0 && shared_weight > 0 ? gain(weight) / gain(shared_weight) : gain(1);
  return parameters.number("attention_factor", kSmallest, 1e3).value_or(implied);
}

void scale_as_yarn(const Fields& parameters, double theta, ScaledRope& scaled) {
  const double trained = trained_positions(parameters, scaled);
  const double factor =
      parameters.is_null("factor") ? scaled.max_positions / trained : required_factor(parameters, "factor");
  auto& frequencies = scaled.rope.frequencies;
  const auto pairs = static_cast<double>(frequencies.size());
  const auto pair_that_makes = [&](double turns) {
    return pairs * std::log(trained / (turns * kTurn)) / std::log(theta);
  };
  double first = pair_that_makes(nonzero_or(parameters, "beta_fast", 32));
  double last = pair_that_makes(nonzero_or(parameters, "beta_slow", 1));
  if (parameters.flag("truncate").value_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double ramp = first == last ? 0.001 : last - first;
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    frequencies[pair] = slowed(frequencies[pair], factor, (static_cast<double>(pair) - first) / ramp);
  }
  scaled.rope.amplitude = yarn_amplitude(parameters, factor);
  extend(scaled, trained * factor);
}

}  // namespace

ScaledRope read_rope(const Fields& parameters, const RopeBasis& basis) {
  const double theta = parameters.number("rope_theta", 1.001, kLargest).value_or(basis.default_theta);
  ScaledRope scaled{.max_positions = basis.max_positions};
  for (int dim = 0; dim < basis.turning_dims; dim += 2) {
    scaled.rope.frequencies.push_back(1 / std::pow(theta, static_cast<double>(dim) / basis.turning_dims));
  }
  const std::string type = parameters.text("rope_type").value_or("default");
  if (type == "linear") {
    scale_linearly(parameters, scaled);
  } else if (type == "llama3") {
    scale_as_llama3(parameters, scaled);
  } else if (type == "yarn") {
    scale_as_yarn(parameters, theta, scaled);
  } else {
    require(type == "default", "{}: the rope type {:?} is not supported; default, linear, llama3 and yarn are",
            parameters.where(), type);
  }
  return scaled;
}

}  // namespace isobit
