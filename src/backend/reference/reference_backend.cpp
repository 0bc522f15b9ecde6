#include "backend/reference/reference_backend.h"

#include <algorithm>
#include <cmath>

#include "backend/reference/definitions.h"
#include "ops/host_backend.h"

namespace isobit::reference {
namespace {

Matrix as_matrix(Operand operand) { return {reinterpret_cast<float*>(operand.data), operand.rows, operand.columns}; }

class ReferenceBackend final : public HostBackend {
 public:
  std::string description() const override { return "reference"; }

  WeightPlan plan(const WeightSource& source) const override {
    return {sizeof(float) * std::max(source.experts, 1) * source.rows() * source.inputs(), "plain loops"};
  }

  std::unique_ptr<Weight> pack(const WeightSource& source) override {
    auto weight = std::make_unique<PlainWeight>();
    for (const StoredTensor& part : source.parts) {
      const std::vector<float> values = part.decode();
      weight->values.insert(weight->values.end(), values.begin(), values.end());
    }
    weight->inputs = source.inputs();
    weight->outputs = source.outputs();
    weight->activation = source.activation;
    return weight;
  }

  size_t operand_bytes(int rows, int columns) const override { return sizeof(float) * rows * columns; }
  size_t kv_page_bytes(const AttentionShape& shape) const override { return reference::kv_page_bytes(shape); }
  size_t delta_state_bytes(const DeltaShape& shape) const override { return reference::delta_state_bytes(shape); }
  size_t workspace_bytes(const AttentionShape& /*shape*/, const StepLimits& /*limits*/) const override { return 0; }
  size_t workspace_bytes(const DeltaShape& /*shape*/, const StepLimits& /*limits*/) const override { return 0; }
  size_t workspace_bytes(const MixtureShape& /*shape*/, const StepLimits& /*limits*/) const override { return 0; }

  void embed(const Step& step, const int32_t* last_sampled, const Weight& table, float scale, Matrix out) override {
    const float* values = static_cast<const PlainWeight&>(table).values.data();
    for (int row = 0; row < step.rows; ++row) {
      const float* first = values + int64_t{step.token_id(row, last_sampled)} * out.columns;
      std::transform(first, first + out.columns, out.row(row), [&](float value) { return value * scale; });
    }
  }

  void rms_norm(Matrix x, const int32_t* rows, const Norm& norm, Operand out) override {
    for (int row = 0; row < out.rows; ++row) {
      narrow(normed(widen(x.row(rows != nullptr ? rows[row] : row), x.columns), norm), as_matrix(out).row(row));
    }
  }

  void add_normed(Matrix x, const Norm& norm, Matrix residual) override {
    for (int row = 0; row < x.rows; ++row) {
      Values sums = normed(widen(x.row(row), x.columns), norm);
      for (int i = 0; i < x.columns; ++i) sums[i] += residual.row(row)[i];
      narrow(sums, residual.row(row));
    }
  }

  void linear(Operand x, const Weight& weight, const float* bias, Matrix out) override {
    std::fill(out.row(0), out.row(out.rows), 0.0F);
    linear_add(x, weight, bias, out);
  }

  void linear_add(Operand x, const Weight& weight, const float* bias, Matrix residual) override {
    for (int row = 0; row < x.rows; ++row) {
      Values sums = product(widen(as_matrix(x).row(row), x.columns), weight);
      for (int i = 0; i < weight.outputs; ++i)
        sums[i] += double{residual.row(row)[i]} + (bias != nullptr ? bias[i] : 0);
      narrow(sums, residual.row(row));
    }
  }

  void linear_gated(Operand x, const Weight& gate_up, Operand out) override {
    for (int row = 0; row < x.rows; ++row) {
      narrow(gated_product(widen(as_matrix(x).row(row), x.columns), gate_up), as_matrix(out).row(row));
    }
  }

  void mix_experts(const Mixture& layer, Matrix router_logits, Matrix residual) override {
    reference::mix_experts(layer, router_logits, residual);
  }

  void rope_rotations(const Step& step, const Rope& rope, Matrix out) override {
    for (int row = 0; row < step.rows; ++row) {
      for (int j = 0; j < rope.pairs; ++j) {
        const double angle = step.tokens[row].position * rope.frequencies[j];
        out.row(row)[j] = static_cast<float>(std::cos(angle) * rope.amplitude);
        out.row(row)[rope.pairs + j] = static_cast<float>(std::sin(angle) * rope.amplitude);
      }
    }
  }

  void attention(const Step& step, const Attention& layer, Matrix projected, Operand out) override {
    reference::attention(step, layer, projected, as_matrix(out));
  }

  void gated_delta(const Step& step, const GatedDelta& layer, Matrix projected, Operand out) override {
    reference::gated_delta(step, layer, projected, as_matrix(out));
  }

  void sample(Matrix logits, const Sampling& sampling) override {
    for (int row = 0; row < logits.rows; ++row) {
      const SampleRequest& request = sampling.requests[row];
      sampling.samples[row] = reference::sample({logits.row(row), logits.row(row + 1)}, request, sampling);
      if (request.slot != kNoSlot) sampling.last_sampled[request.slot] = sampling.samples[row].token.id;
    }
  }
};

}  // namespace
}  // namespace isobit::reference

std::unique_ptr<isobit::Backend> isobit::make_reference_backend() {
  return std::make_unique<reference::ReferenceBackend>();
}
