// Writes a weight's layout, and reads rows of it back as embeddings.
#include <algorithm>

#include "backend/gpu/codes.cuh"
#include "backend/gpu/ops.h"

namespace isobit::gpu {
namespace {

constexpr int kThreads = 256;

// The pair of numbers at an even column of a plain layout.
__device__ uint32_t& pair_at(const WeightLayout& weight, int row, int column, int plane, int expert = 0) {
  auto* block =
      reinterpret_cast<uint32_t*>(weight.block(row / kStripRows, column / kGroup * weight.planes + plane, expert));
  const int tile = column % kGroup / 16;
  const int lane = row % kStripRows / 2 * 4 + column % 8 / 2;
  return block[(tile * kWarp + lane) * 4 + column % 16 / 8 * 2 + row % 2];
}

// One of the four lanes that share a group of a coded row.
struct CodedPlace {
  int format;
  int lane;
  std::byte* block;
  std::byte* header;

  __device__ CodedPlace(const WeightLayout& weight, int row, int group, int quarter, int expert = 0) {
    const CodedRows rows = row % 2 == 0 ? weight.rows[0] : weight.rows[1];
    format = rows.format;
    lane = row % kStripRows / 2 * 4 + quarter;
    block = weight.block(row / kStripRows, group, expert) + rows.block_offset;
    header = weight.header(row / kStripRows, group, expert) + rows.header_offset;
  }
};

// Some rows of a stored matrix. Its row i becomes packed row first_packed + i * stride.
struct Piece {
  const std::byte* values;
  const float* scales;  // from the tile of the first row on, or null
  int tile_rows;
  int tile_columns;
  int first_row;
  int rows;
  int columns;
  int expert;
  int first_packed;
  int stride;
};

// One warp per row.
template <typename Block>
__global__ void pack_rows(Piece piece, WeightLayout weight) {
  await_previous_kernel();
  const int index = (blockIdx.x * kThreads + threadIdx.x) / kWarp;
  if (index >= piece.rows) return;
  const int lane = threadIdx.x % kWarp;
  const int row = piece.first_packed + (piece.first_row + index) * piece.stride;
  StoredRow<Block> stored{
      reinterpret_cast<const Block*>(piece.values) + int64_t{index} * (piece.columns / Block::kValues), piece.columns,
      piece.scales, piece.tile_columns};
  if (stored.scales != nullptr) {
    const int tile = (piece.first_row + index) / piece.tile_rows - piece.first_row / piece.tile_rows;
    stored.scales += tile * ceil_div(piece.columns, piece.tile_columns);
  }

  float gain = 1;
  if (weight.row_scales != nullptr) {
    // A coded row of zeros may still have large scales, which its gain must not take to infinity.
    float largest = weight.coded ? 0x1p-60F : 0;
    for (int column = lane; column < piece.columns; column += kWarp)
      largest = fmaxf(largest, fabsf(stored.value(column)));
    const HalfScale scale(lane_max(largest));
    if (lane == 0) weight.row_scales[piece.expert * weight.strips * kStripRows + row] = scale.from_half;
    gain = scale.to_half;
  }
  if (weight.coded) {
    for (int group = lane / 4; group < weight.blocks; group += kWarp / 4) {
      const CodedPlace place(weight, row, group, lane % 4, piece.expert);
      Codes<Block>::pack(stored, group, place.lane, place.block, place.header);
    }
  } else if constexpr (!Quantized<Block>) {
    for (int column = 2 * lane; column < piece.columns; column += kGroup) {
      float low = stored.value(column) * gain;
      float high = stored.value(column + 1) * gain;
      for (int plane = 0; plane < weight.planes; ++plane) {
        pair_at(weight, row, column, plane, piece.expert) =
            weight.row_scales == nullptr ? pack_pair<Bfloat>(low, high) : take_term<Half>(low, high);
      }
    }
  }
}

__global__ void embed_plain(Step step, const int32_t* last_sampled, WeightLayout table, float scale, Matrix out) {
  allow_next_kernel();
  await_previous_kernel();
  const int column = 2 * (blockIdx.y * kThreads + threadIdx.x);
  if (column >= out.columns) return;
  const int id = step.token_id(blockIdx.x, last_sampled);
  float2 pair{};
  if (table.row_scales == nullptr) {
    pair = unpack_pair<Bfloat>(pair_at(table, id, column, 0));
  } else {
    for (int plane = 0; plane < table.planes; ++plane) {
      const float2 term = unpack_pair<Half>(pair_at(table, id, column, plane));
      pair = {fmaf(term.x, table.row_scales[id], pair.x), fmaf(term.y, table.row_scales[id], pair.y)};
    }
  }
  out.row(blockIdx.x)[column] = pair.x * scale;
  if (column + 1 < out.columns) out.row(blockIdx.x)[column + 1] = pair.y * scale;
}

__global__ void embed_coded(Step step, const int32_t* last_sampled, WeightLayout table, float scale, Matrix out) {
  allow_next_kernel();
  await_previous_kernel();
  const int group = (blockIdx.y * kThreads + threadIdx.x) / 4;
  if (group >= table.blocks) return;
  const CodedPlace place(table, step.token_id(blockIdx.x, last_sampled), group, threadIdx.x % 4);
  RowHeader header;
  read_row_header(place.header, place.lane, header);
  float values[kLaneValues];
  visit_codes(place.format,
              [&](auto codes) { codes.template unpack<true>(place.block, header, group, place.lane, 1, values); });
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    const int column = group * kGroup + column_of(place.lane, i);
    if (column < out.columns) out.row(blockIdx.x)[column] = values[i] * scale;
  }
}

void pack_part(const Device& device, Uploader& uploader, const StoredTensor& part, Piece piece,
               const WeightLayout& weight) {
  const auto kernel = std::visit([]<typename Block>(const Block&) { return &pack_rows<Block>; }, part.format);
  const ScaleGrid& grid = part.scales;
  const auto rows = static_cast<int>(part.shape[0]);
  piece.columns = static_cast<int>(part.shape[1]);
  piece.tile_rows = grid.tile_rows;
  piece.tile_columns = grid.tile_columns;
  const size_t row_bytes = stored_bytes(part.format, piece.columns);
  const auto batch = static_cast<int>(ceil_div(Uploader::kBatchBytes * 15 / 32, row_bytes));
  for (; piece.first_row < rows; piece.first_row += batch) {
    piece.rows = std::min(batch, rows - piece.first_row);
    std::span scales(grid.values);
    if (!scales.empty()) {
      scales = scales.first(size_t{1} * ceil_div(piece.first_row + piece.rows, grid.tile_rows) * grid.columns)
                   .subspan(size_t{1} * piece.first_row / grid.tile_rows * grid.columns);
    }
    uploader.send(part.bytes.subspan(piece.first_row * row_bytes, piece.rows * row_bytes), std::as_bytes(scales),
                  [=, &device](const std::byte* values, const std::byte* tile_scales) mutable {
                    piece.values = values;
                    piece.scales = scales.empty() ? nullptr : reinterpret_cast<const float*>(tile_scales);
                    launch(device, kernel, {dim3(ceil_div(piece.rows * kWarp, kThreads)), kThreads}, piece, weight);
                  });
  }
}

}  // namespace

std::unique_ptr<Weight> pack(const Device& device, Uploader& uploader, const WeightSource& source) {
  auto weight = std::make_unique<PackedWeight>();
  weight->outputs = source.outputs();
  weight->inputs = source.inputs();
  weight->input_encoding = input_encoding(device.dtype, source);
  weight->activation = source.activation;
  weight->segments = plan_segments(device.dtype, source);
  const size_t bytes = plan(device, source).bytes;
  weight->memory = allocate(bytes);
  std::byte* next = weight->memory.get();
  check(cudaMemsetAsync(next, 0, bytes, device.stream), "clear memory");

  const bool interleaved = source.join == WeightSource::Join::kGateUp;
  for (Segment& segment : weight->segments) {
    segment.layout.data = next;
    if (static_cast<Encoding>(weight->input_encoding) != Encoding::kBfloat) {
      segment.layout.row_scales = reinterpret_cast<float*>(next + segment.value_bytes);
    }
    next += segment.bytes;
    for (int expert = 0; expert < std::max(source.experts, 1); ++expert) {
      Piece piece{.expert = expert, .stride = interleaved ? 2 : 1};
      for (const StoredTensor& part : source.parts_of(expert).subspan(segment.first_part, segment.parts)) {
        pack_part(device, uploader, part, piece, segment.layout);
        piece.first_packed += interleaved ? 1 : static_cast<int>(part.shape[0]);
      }
    }
  }
  uploader.flush();
  check(cudaStreamSynchronize(device.stream), "pack weights");
  return weight;
}

void embed(const Device& device, const Step& step, const int32_t* last_sampled, const Weight& table, float scale,
           Matrix out) {
  const WeightLayout& layout = packed(table).segments.front().layout;
  const int threads = layout.coded ? 4 * layout.blocks : ceil_div(out.columns, 2);
  launch(device, layout.coded ? embed_coded : embed_plain, {dim3(step.rows, ceil_div(threads, kThreads)), kThreads},
         step, last_sampled, layout, scale, out);
}

int compiled_architecture() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, embed_plain) == cudaSuccess ? attributes.ptxVersion : 0;
}

}  // namespace isobit::gpu
