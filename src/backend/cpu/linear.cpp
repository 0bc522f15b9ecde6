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

struct Task {
  int first_row;
  int rows;
  int first_panel;
  int panels;

  int first_column() const { return first_panel * kPanelWidth; }
  int width() const { return panels * kPanelWidth; }
};

void multiply_part(Operand x, const PackedWeight::Part& part, const Task& task, float* sums) {
  multiply(part.layout, {.x = operand_row(x, task.first_row),
                         .x_row_bytes = row_bytes(x.columns, x.encoding),
                         .rows = task.rows,
                         .inputs = x.columns,
                         .panels = part.panel(task.first_panel),
                         .panel_bytes = part.panel_bytes,
                         .panel_count = task.panels,
                         .upcoming = part.panel(task.first_panel + task.panels),
                         .out = sums,
                         .out_stride = task.width()});
}

void run_plain(const Linear& op, const PackedWeight::Part& part, const Task& task) {
  HWY_ALIGN float sums[kTaskSums];
  multiply_part(op.x, part, task, sums);
  const int first = part.first_column + task.first_column();
  const int columns = std::min(task.width(), part.columns - task.first_column());
  for (int row = 0; row < task.rows; ++row) {
    float* out = op.out.row(task.first_row + row) + first;
    for (int i = 0; i < columns; i += kLanes) {
      Floats sum = load(sums + row * task.width() + i);
      if (op.bias != nullptr) sum = hn::Add(sum, load(op.bias + first + i, columns - i));
      if (op.ending == Linear::Ending::kAdd) sum = hn::Add(sum, load(out + i, columns - i));
      store(sum, out + i, columns - i);
    }
  }
}

void run_gated(const Linear& op, const Task& task) {
  HWY_ALIGN float gates[kTaskSums];
  HWY_ALIGN float ups[kTaskSums];
  multiply_part(op.x, op.weight.parts[0], task, gates);
  multiply_part(op.x, op.weight.parts[1], task, ups);
  const int columns = std::min(task.width(), op.weight.outputs - task.first_column());
  for (int row = 0; row < task.rows; ++row) {
    for (int i = 0; i < columns; i += kLanes) {
      const int index = row * task.width() + i;
      store_operand(hn::Mul(silu(load(gates + index)), load(ups + index)), op.gated, task.first_row + row,
                    task.first_column() + i, columns - i);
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
  int strips = 0;
  for (const PackedWeight::Part& part : parts) strips += ceil_div(part.panels, strip_panels);

  pool.run(ceil_div(op.x.rows, block_rows) * strips, [&](int index, int /*thread*/) {
    const int first_row = index / strips * block_rows;
    const PackedWeight::Part* part = parts.data();
    int panel = index % strips * strip_panels;
    for (; panel >= part->panels; ++part) panel -= round_up(part->panels, strip_panels);
    const Task task{.first_row = first_row,
                    .rows = std::min(block_rows, op.x.rows - first_row),
                    .first_panel = panel,
                    .panels = std::min(strip_panels, part->panels - panel)};
    gated ? run_gated(op, task) : run_plain(op, *part, task);
  });
}

void rms_norm(ThreadPool& pool, Matrix x, const int32_t* rows, const Norm& norm, Operand out) {
  pool.run(out.rows,
           [&](int row, int /*thread*/) { norm_row(x.row(rows != nullptr ? rows[row] : row), norm, out, row); });
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
