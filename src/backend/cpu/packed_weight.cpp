#include "backend/cpu/packed_weight.h"

#include <algorithm>
#include <type_traits>

#include "backend/cpu/panels.h"

namespace isobit::cpu {
namespace {

Inputs choose_inputs(const Coding& coding, const VectorUnit& unit, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return Inputs::kTwoWords;
  return dtype == Dtype::kAuto ? fastest_inputs(coding, unit.byte_products) : Inputs::kWords;
}

std::string_view describe(const PackedWeight::Part& part) {
  if (part.inputs == Inputs::kWords) return "int16 dot products";
  if (part.inputs == Inputs::kTwoWords) return "int16 dot products, two terms";
  if (part.inputs != Inputs::kOperand) return "int8 dot products";
  return std::holds_alternative<Bf16Pairs>(part.layout) ? "bfloat16 dot products" : "float32 multiply-adds";
}

}  // namespace

PackedWeight::PackedWeight(const WeightSource& source, const VectorUnit& unit, Dtype dtype)
    : panel_width(unit.panel_width), experts(std::max(source.experts, 1)), activation(source.activation) {
  if (source.exact) dtype = Dtype::kFloat32;
  const auto is_bf16 = [](const StoredTensor& part) { return std::holds_alternative<Bf16>(part.format); };
  const bool pairs = unit.bf16_dot && dtype != Dtype::kFloat32 && std::ranges::all_of(source.parts_of(0), is_bf16);
  inputs = source.inputs();
  outputs = source.outputs();
  input_encoding = pairs ? kBf16Rows : kFloatRows;

  int first_column = 0;
  for (const StoredTensor& stored : source.parts_of(0)) {
    const auto columns = static_cast<int>(stored.shape[0]);
    Part part{.format = stored.format,
              .first_column = first_column,
              .columns = columns,
              .panels = ceil_div(columns, panel_width),
              .offset = expert_bytes};
    std::visit(
        [&]<typename Block>(const Block&) {
          if constexpr (Quantized<Block>) {
            part.inputs = choose_inputs(Block::kCoding, unit, dtype);
          } else if constexpr (std::is_same_v<Block, Bf16>) {
            part.layout = pairs ? Layout(Bf16Pairs{}) : Bf16Halves{};
          } else {
            part.layout = Plain<Block>{};
          }
        },
        stored.format);
    part.panel_bytes = panel_bytes({part.format, part.layout, inputs, panel_width});
    expert_bytes += round_up(part.panels * part.panel_bytes, kLineBytes);
    first_column += columns;
    parts.push_back(part);
  }
}

std::string PackedWeight::describe_kernels() const {
  std::string text;
  for (auto part = parts.begin(); part != parts.end(); ++part) {
    if (std::any_of(parts.begin(), part, [&](const Part& other) { return describe(other) == describe(*part); }))
      continue;
    text.append(text.empty() ? "" : " and ").append(describe(*part));
  }
  return text;
}

void PackedWeight::fill(const WeightSource& source, Buffer memory, ThreadPool& pool) {
  data = std::move(memory);
  for (size_t i = 0; i < parts.size(); ++i) {
    const Part& part = parts[i];
    pool.run(experts * part.panels, [&](int task, int /*thread*/) {
      const int expert = task / part.panels;
      const int index = task % part.panels;
      pack_panel({part.format, part.layout, inputs, panel_width}, source.parts_of(expert)[i], index * panel_width,
                 panel(part, expert, index));
    });
  }
}

void PackedWeight::decode_column(int column, float* out) const {
  const Part* part = parts.data();
  for (; column >= part->columns; ++part) column -= part->columns;
  read_column({part->format, part->layout, inputs, panel_width}, panel(*part, 0, column / panel_width),
              column % panel_width, out);
}

}  // namespace isobit::cpu
