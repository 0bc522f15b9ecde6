// Chooses the encoding and the layouts of a weight.
#include <algorithm>

#include "backend/gpu/codes.cuh"
#include "backend/gpu/ops.h"

namespace isobit::gpu {
namespace {

template <typename Block>
bool is_stored_as(const StoredTensor& tensor) {
  return std::holds_alternative<Block>(tensor.format);
}

bool is_unquantized(const StoredTensor& tensor) {
  return is_stored_as<Bf16>(tensor) || is_stored_as<F16>(tensor) || is_stored_as<F32>(tensor);
}

// The planes of a part's plain layout, or 0 if it must be coded.
int plain_planes(const StoredTensor& part, Encoding encoding) {
  if (encoding == Encoding::kBfloat ? !is_stored_as<Bf16>(part) : !is_unquantized(part)) return 0;
  return is_stored_as<F32>(part) ? 2 : 1;
}

bool share_plain_layout(const StoredTensor& a, const StoredTensor& b, Encoding encoding) {
  return plain_planes(a, encoding) > 0 && plain_planes(a, encoding) == plain_planes(b, encoding);
}

WeightLayout lay_out(const StoredTensor& even, const StoredTensor& odd, int rows, Encoding encoding) {
  WeightLayout layout{.strips = round_up(ceil_div(rows, kStripRows), kSlabStrips),
                      .coded = !share_plain_layout(even, odd, encoding)};
  layout.planes = layout.coded ? 1 : plain_planes(even, encoding);
  layout.blocks = ceil_div(static_cast<int>(even.shape[1]), kGroup) * layout.planes;
  layout.block_bytes = layout.coded ? 0 : kPlainBlockBytes;
  for (int i = 0; layout.coded && i < 2; ++i) {
    const Format& format = (i == 0 ? even : odd).format;
    layout.rows[i] = {static_cast<int>(format.index()), layout.block_bytes, layout.header_bytes};
    std::visit(
        [&]<typename Block>(const Block&) {
          layout.block_bytes += Codes<Block>::kBlockBytes;
          layout.header_bytes += Codes<Block>::kHeaderBytes;
        },
        format);
  }
  layout.slab_bytes = kSlabStrips * (int64_t{layout.blocks} * layout.block_bytes +
                                     ceil_div(layout.blocks, kUnitBlocks) * layout.header_bytes);
  return layout;
}

}  // namespace

int input_encoding(Dtype dtype, const WeightSource& source) {
  const auto parts = source.parts_of(0);
  if (dtype == Dtype::kFloat32 || source.exact) return static_cast<int>(Encoding::kTwoHalves);
  // Rounding F16 or F32 weights to bfloat16 would gain no speed that matters, but quantized ones are rounded anyway.
  const bool rounds = std::ranges::all_of(parts, is_stored_as<Bf16>) || !std::ranges::all_of(parts, is_unquantized);
  return static_cast<int>(dtype != Dtype::kFloat16 && rounds ? Encoding::kBfloat : Encoding::kHalf);
}

std::vector<Segment> plan_segments(Dtype dtype, const WeightSource& source) {
  const auto encoding = static_cast<Encoding>(input_encoding(dtype, source));
  const auto parts = source.parts_of(0);
  const bool gated = source.join == WeightSource::Join::kGateUp;
  std::vector<Segment> segments;
  for (int next = 0, first_output = 0; next < std::ssize(parts);) {
    const int first = next;
    int rows = 0;
    for (; next < std::ssize(parts); ++next) {
      const bool same_format = parts[next].format.index() == parts[first].format.index();
      if (!gated && !same_format && !share_plain_layout(parts[next], parts[first], encoding)) break;
      rows += static_cast<int>(parts[next].shape[0]);
    }
    const WeightLayout layout = lay_out(parts[first], parts[next - 1], rows, encoding);
    const size_t strips = size_t{1} * std::max(source.experts, 1) * layout.strips;
    const size_t value_bytes = strips / kSlabStrips * layout.slab_bytes;
    const size_t scale_bytes = encoding == Encoding::kBfloat ? 0 : sizeof(float) * strips * kStripRows;
    segments.push_back({.layout = layout,
                        .first_part = first,
                        .parts = next - first,
                        .first_output = first_output,
                        .outputs = gated ? rows / 2 : rows,
                        .value_bytes = value_bytes,
                        .bytes = round_up(value_bytes + scale_bytes, kAlignment)});
    first_output += rows;
  }
  return segments;
}

WeightPlan plan(const Device& device, const WeightSource& source) {
  constexpr std::array kInputs = {"bfloat16", "scaled float16", "two float16 terms"};
  WeightPlan plan{
      0, std::string(device.hopper ? "wgmma on " : "mma.sync on ") + kInputs[input_encoding(device.dtype, source)]};
  bool coded = false;
  for (const Segment& segment : plan_segments(device.dtype, source)) {
    plan.bytes += segment.bytes;
    coded |= segment.layout.coded;
  }
  if (coded) plan.kernel += ", unpacked in registers";
  return plan;
}

}  // namespace isobit::gpu
