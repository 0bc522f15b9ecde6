// Linear layers, and the norms around them.
#include "backend/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/linear.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isobit::cpu::HWY_NAMESPACE {
namespace {

constexpr int kMostStreamedRows = 10;
constexpr int kTaskSums = kBlockRows * kMaxTilePanels * kPanelWidth;

struct Task {
  int first_row;
  int rows;
  int expert;
  int first_panel;
  int panel_stride;
  int panels;

  int column(int panel) const { return (first_panel + panel * panel_stride) * kPanelWidth; }
  int sum_index(int row, int panel) const { return (row * panels + panel) * kPanelWidth; }
};

void multiply_part(const Linear& op, const PackedWeight::Part& part, const Task& task, float* sums) {
  const Operand x = op.x;
  const std::byte* panels = op.weight.panel(part, task.expert, task.first_panel);
  if (part.inputs != Inputs::kOperand) {
    multiply(part.format, part.inputs,
             {.x = RoundedRows(x, part.inputs, task.first_row),
              .rows = task.rows,
              .inputs = x.columns,
              .panels = panels,
              .panel_bytes = task.panel_stride * part.panel_bytes,
              .panel_count = task.panels,
              .out = sums,
              .out_stride = task.panels * kPanelWidth});
    return;
  }
  const bool is_fp8 = std::holds_alternative<Fp8>(part.format);
  multiply(part.layout, {.x = operand_row(x, task.first_row),
                         .x_row_bytes = row_bytes(x.columns, x.encoding),
                         .rows = task.rows,
                         .inputs = x.columns,
                         .panels = panels,
                         .panel_bytes = task.panel_stride * part.panel_bytes,
                         .panel_count = task.panels,
                         .upcoming = panels + (task.panels > 1 ? kStreamAheadBytes : part.panel_bytes),
                         .out = sums,
                         .out_stride = task.panels * kPanelWidth,
                         .scales = is_fp8 ? panels + x.columns * kPanelWidth : nullptr});
}

void run_plain(const Linear& op, const PackedWeight::Part& part, const Task& task) {
  HWY_ALIGN float sums[kTaskSums];
  multiply_part(op, part, task, sums);
  for (int row = 0; row < task.rows; ++row) {
    for (int panel = 0; panel < task.panels; ++panel) {
      const int first = part.first_column + task.column(panel);
      const int columns = std::min(kPanelWidth, part.columns - task.column(panel));
      float* out = op.out.row(task.first_row + row) + first;
      for (int i = 0; i < columns; i += kLanes) {
        Floats sum = load(sums + task.sum_index(row, panel) + i);
        if (op.bias != nullptr) sum = hn::Add(sum, load(op.bias + first + i, columns - i));
        if (op.ending == Linear::Ending::kAdd) sum = hn::Add(sum, load(out + i, columns - i));
        store(sum, out + i, columns - i);
      }
    }
  }
}

void run_gated(const Linear& op, const Task& task) {
  HWY_ALIGN float gates[kTaskSums];
  HWY_ALIGN float ups[kTaskSums];
  multiply_part(op, op.weight.parts[0], task, gates);
  multiply_part(op, op.weight.parts[1], task, ups);
  for (int row = 0; row < task.rows; ++row) {
    for (int panel = 0; panel < task.panels; ++panel) {
      const int columns = std::min(kPanelWidth, op.weight.outputs - task.column(panel));
      for (int i = 0; i < columns; i += kLanes) {
        const int index = task.sum_index(row, panel) + i;
        const Floats gate = load(gates + index);
        const Floats active = op.weight.activation == Activation::kSilu ? silu(gate) : gelu_tanh(gate);
        store_operand(hn::Mul(active, load(ups + index)), op.gated, task.first_row + row, task.column(panel) + i,
                      columns - i);
      }
    }
  }
}

void round_inputs(ThreadPool& pool, const Linear& op) {
  const auto& parts = op.weight.parts;
  for (auto part = parts.begin(); part != parts.end(); ++part) {
    const bool is_new = std::ranges::find(parts, part->inputs, &PackedWeight::Part::inputs) == part;
    if (!is_new || part->inputs == Inputs::kOperand) continue;
    pool.run(op.x.rows, [&](int row, int /*thread*/) { round_row(op.x, row, part->inputs); });
  }
}

void norm_row(const float* x, const Norm& norm, Operand out, int row) {
  const Normalizer normed(norm, x, out.columns);
  for (int i = 0; i < out.columns; i += kLanes)
    store_operand(normed(x, i, out.columns - i), out, row, i, out.columns - i);
}

}  // namespace

void linear(ThreadPool& pool, const Linear& op) {
  if (op.x.rows == 0) return;
  const bool gated = op.ending == Linear::Ending::kGate;
  const std::span parts(op.weight.parts.data(), gated ? 1 : op.weight.parts.size());
  round_inputs(pool, op);
  const int height = op.blocks.empty() ? block_rows(op.x.rows) : std::ranges::max(op.blocks, {}, &RowBlock::rows).rows;
  const int blocks = op.blocks.empty() ? ceil_div(op.x.rows, height) : static_cast<int>(op.blocks.size());
  const auto block_at = [&](int i) {
    return op.blocks.empty() ? RowBlock{i * height, std::min(height, op.x.rows - i * height), 0} : op.blocks[i];
  };
  // With few rows, the panels of a strip lie far apart, so that successive tasks extend the same few streams through
  // memory. With many, quantized panels lie side by side and share each read of the inputs.
  const bool streams = height <= kMostStreamedRows;
  const int widest = parts[0].inputs == Inputs::kOperand ? tile_panels(height) : kMaxTilePanels;
  // Wide strips are faster, unless they leave threads without work.
  const int strip_panels =
      int64_t{blocks} * op.weight.outputs >= 2 * pool.threads() * widest * kPanelWidth ? widest : 1;
  const auto strips_of = [&](const PackedWeight::Part& part) { return ceil_div(part.panels, strip_panels); };
  int strips = 0;
  for (const PackedWeight::Part& part : parts) strips += strips_of(part);

  pool.run(blocks * strips, [&](int index, int /*thread*/) {
    const RowBlock block = block_at(index / strips);
    const PackedWeight::Part* part = parts.data();
    int strip = index % strips;
    for (; strip >= strips_of(*part); ++part) strip -= strips_of(*part);
    const Task task{.first_row = block.first_row,
                    .rows = block.rows,
                    .expert = block.expert,
                    .first_panel = streams ? strip : strip * strip_panels,
                    .panel_stride = streams ? strips_of(*part) : 1,
                    .panels = streams ? ceil_div(part->panels - strip, strips_of(*part))
                                      : std::min(strip_panels, part->panels - strip * strip_panels)};
    gated ? run_gated(op, task) : run_plain(op, *part, task);
  });
}

void rms_norm(ThreadPool& pool, Matrix x, const int32_t* rows, const Norm& norm, Operand out) {
  pool.run(out.rows,
           [&](int row, int /*thread*/) { norm_row(x.row(rows != nullptr ? rows[row] : row), norm, out, row); });
}

void add_normed(ThreadPool& pool, Matrix x, const Norm& norm, Matrix residual) {
  pool.run(x.rows, [&](int row, int /*thread*/) {
    const Normalizer normed(norm, x.row(row), x.columns);
    float* sums = residual.row(row);
    for (int i = 0; i < x.columns; i += kLanes) {
      const int left = x.columns - i;
      store(hn::Add(load(sums + i, left), normed(x.row(row), i, left)), sums + i, left);
    }
  });
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
