// Moves a weight's values into a panel, and back out.
#pragma once

#include "backend/cpu/layouts.h"

namespace isobit::cpu {

struct PanelShape {
  const Format& format;
  Layout layout;  // unless the format is quantized
  int inputs;
  int width;
};

size_t panel_bytes(const PanelShape& shape);
// The panel's columns are rows of `stored`.
void pack_panel(const PanelShape& shape, const StoredTensor& stored, int first_row, std::byte* panel);
void read_column(const PanelShape& shape, const std::byte* panel, int column, float* out);

}  // namespace isobit::cpu
