// Linear layers, and the norm that feeds them.
#include "backend/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/linear.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isobit::cpu::HWY_NAMESPACE {
namespace {

// A task multiplies a block of rows by a strip of panels. The rows stay in cache from one strip to the next.
constexpr int kBlockRows = 16 * kTileRows;
constexpr int kTaskSums = kBlockRows * kPanelWidth;
static_assert(kTileRows * kMaxTilePanels <= kBlockRows, "only blocks of one tile have wider strips");

// Strips are wide when rows are few. Memory is then the limit, and is fastest when read just this far ahead.
constexpr int kStreamAheadBytes = 512;

// The panels of a strip lie far apart, so that successive tasks extend the same few streams through memory.
struct Task {
  int first_row;
  int rows;
  int first_panel;
  int panel_stride;
  int panels;

  int column(int panel) const { return (first_panel + panel * panel_stride) * kPanelWidth; }
  int sum_index(int row, int panel) const { return (row * panels + panel) * kPanelWidth; }
};

void multiply_part(Operand x, const PackedWeight::Part& part, const Task& task, float* sums) {
  const std::byte* panels = part.panel(task.first_panel);
  multiply(part.layout, {.x = operand_row(x, task.first_row),
                         .x_row_bytes = row_bytes(x.columns, x.encoding),
                         .rows = task.rows,
                         .inputs = x.columns,
                         .panels = panels,
                         .panel_bytes = task.panel_stride * part.panel_bytes,
                         .panel_count = task.panels,
                         .upcoming = panels + (task.panels > 1 ? kStreamAheadBytes : part.panel_bytes),
                         .out = sums,
                         .out_stride = task.panels * kPanelWidth});
}

void run_plain(const Linear& op, const PackedWeight::Part& part, const Task& task) {
  HWY_ALIGN float sums[kTaskSums];
  multiply_part(op.x, part, task, sums);
  for (int panel = 0; panel < task.panels; ++panel) {
    const int first = part.first_column + task.column(panel);
    const int columns = std::min(kPanelWidth, part.columns - task.column(panel));
    for (int row = 0; row < task.rows; ++row) {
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
  multiply_part(op.x, op.weight.parts[0], task, gates);
  multiply_part(op.x, op.weight.parts[1], task, ups);
  for (int panel = 0; panel < task.panels; ++panel) {
    const int columns = std::min(kPanelWidth, op.weight.outputs - task.column(panel));
    for (int row = 0; row < task.rows; ++row) {
      for (int i = 0; i < columns; i += kLanes) {
        const int index = task.sum_index(row, panel) + i;
        store_operand(hn::Mul(silu(load(gates + index)), load(ups + index)), op.gated, task.first_row + row,
                      task.column(panel) + i, columns - i);
      }
    }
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
  const int block_rows = std::min(op.x.rows, round_up(ceil_div(op.x.rows, ceil_div(op.x.rows, kBlockRows)), kTileRows));
  // Wide strips are faster, unless they leave threads without work.
  const int widest = tile_panels(block_rows);
  const int strip_panels = op.weight.outputs >= 2 * pool.threads() * widest * kPanelWidth ? widest : 1;
  const auto strips_of = [&](const PackedWeight::Part& part) { return ceil_div(part.panels, strip_panels); };
  int strips = 0;
  for (const PackedWeight::Part& part : parts) strips += strips_of(part);

  pool.run(ceil_div(op.x.rows, block_rows) * strips, [&](int index, int /*thread*/) {
    const int first_row = index / strips * block_rows;
    const PackedWeight::Part* part = parts.data();
    int strip = index % strips;
    for (; strip >= strips_of(*part); ++part) strip -= strips_of(*part);
    const Task task{.first_row = first_row,
                    .rows = std::min(block_rows, op.x.rows - first_row),
                    .first_panel = strip,
                    .panel_stride = strips_of(*part),
                    .panels = ceil_div(part->panels - strip, strips_of(*part))};
    gated ? run_gated(op, task) : run_plain(op, *part, task);
  });
}

void rms_norm(ThreadPool& pool, Matrix x, const int32_t* rows, const Norm& norm, Operand out) {
  pool.run(out.rows,
           [&](int row, int /*thread*/) { norm_row(x.row(rows != nullptr ? rows[row] : row), norm, out, row); });
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
