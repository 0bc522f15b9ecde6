#include <algorithm>

#include "backend/gpu/operand.cuh"
#include "backend/gpu/ops.h"
#include "backend/gpu/weights.h"

namespace isobit::gpu {
namespace {

constexpr int kThreads = 256;
constexpr size_t kUploadBytes = 64 << 20;

// The pair of numbers at an even column.
__device__ uint32_t& pair_at(const WeightLayout& weight, int row, int column, int plane) {
  auto* block = reinterpret_cast<uint32_t*>(weight.block(row / kStripRows, column / kGroup * weight.planes + plane));
  const int tile = column % kGroup / 16;
  const int lane = row % kStripRows / 2 * 4 + column % 8 / 2;
  return block[(tile * kWarp + lane) * 4 + column % 16 / 8 * 2 + row % 2];
}

// Stored row i becomes packed row first + i * stride.
struct Placement {
  int first;
  int stride;
};

// One warp per row.
template <typename Block>
__global__ void pack_rows(const Block* stored, int rows, int columns, Placement place, WeightLayout weight) {
  await_previous_kernel();
  const int source = (blockIdx.x * kThreads + threadIdx.x) / kWarp;
  if (source >= rows) return;
  const int lane = threadIdx.x % kWarp;
  const int row = place.first + source * place.stride;
  const auto value = [&](int column) {
    const int64_t index = int64_t{source} * columns + column;
    return column < columns ? stored[index / Block::kValues].decode(index % Block::kValues) : 0.0F;
  };

  if (weight.row_scales == nullptr) {
    for (int column = 2 * lane; column < columns; column += kGroup) {
      pair_at(weight, row, column, 0) = pack_pair<Bfloat>(value(column), value(column + 1));
    }
    return;
  }
  float largest = 0;
  for (int column = lane; column < columns; column += kWarp) largest = fmaxf(largest, fabsf(value(column)));
  const HalfScale scale(lane_max(largest));
  if (lane == 0) weight.row_scales[row] = scale.from_half;
  for (int column = 2 * lane; column < columns; column += kGroup) {
    float low = value(column) * scale.to_half;
    float high = value(column + 1) * scale.to_half;
    for (int plane = 0; plane < weight.planes; ++plane)
      pair_at(weight, row, column, plane) = take_term<Half>(low, high);
  }
}

__global__ void embed_rows(Step step, const int32_t* last_sampled, WeightLayout table, Matrix out) {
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
  out.row(blockIdx.x)[column] = pair.x;
  if (column + 1 < out.columns) out.row(blockIdx.x)[column + 1] = pair.y;
}

template <typename Block>
bool is_stored_as(const StoredTensor& tensor) {
  return std::holds_alternative<Block>(tensor.format);
}

Encoding encoding_for(Dtype dtype, const WeightSource& source) {
  if (dtype == Dtype::kFloat32) return Encoding::kTwoHalves;
  return dtype != Dtype::kFloat16 && std::ranges::all_of(source.parts, is_stored_as<Bf16>) ? Encoding::kBfloat
                                                                                           : Encoding::kHalf;
}

void pack_part(const Device& device, const StoredTensor& part, Placement place, const WeightLayout& weight) {
  const auto rows = static_cast<int>(part.shape[0]);
  const auto columns = static_cast<int>(part.shape[1]);
  const size_t row_bytes = stored_bytes(part.format, columns);
  const int batch = static_cast<int>(std::min<size_t>(rows, ceil_div(kUploadBytes, row_bytes)));
  const Buffer upload = allocate(batch * row_bytes);
  for (int done = 0; done < rows; done += batch) {
    const int count = std::min(batch, rows - done);
    check(cudaMemcpyAsync(upload.get(), &part.bytes[done * row_bytes], count * row_bytes, cudaMemcpyHostToDevice,
                          device.stream),
          "receive weights");
    std::visit(
        [&]<typename Block>(Block) {
          launch(device, pack_rows<Block>, {dim3(ceil_div(count * kWarp, kThreads)), kThreads},
                 reinterpret_cast<const Block*>(upload.get()), count, columns,
                 {place.first + done * place.stride, place.stride}, weight);
        },
        part.format);
  }
  check(cudaStreamSynchronize(device.stream), "pack weights");
}

}  // namespace

std::unique_ptr<Weight> pack(const Device& device, const WeightSource& source) {
  const Encoding encoding = encoding_for(device.dtype, source);
  auto weight = std::make_unique<PackedWeight>();
  weight->outputs = source.outputs();
  weight->inputs = source.inputs();
  weight->input_encoding = static_cast<int>(encoding);

  WeightLayout& layout = weight->layout;
  layout.planes = std::ranges::any_of(source.parts, is_stored_as<F32>) ? 2 : 1;
  layout.strips = round_up(ceil_div(source.rows(), kStripRows), kSlabStrips);
  layout.blocks = ceil_div(source.inputs(), kGroup) * layout.planes;
  const size_t value_bytes = size_t{kBlockBytes} * layout.strips * layout.blocks;
  const size_t bytes = value_bytes + sizeof(float) * layout.strips * kStripRows;
  weight->memory = allocate(bytes);
  layout.data = weight->memory.get();
  layout.row_scales = encoding == Encoding::kBfloat ? nullptr : reinterpret_cast<float*>(layout.data + value_bytes);
  check(cudaMemsetAsync(layout.data, 0, bytes, device.stream), "clear memory");

  const bool interleaved = source.join == WeightSource::Join::kGateUp;
  Placement place{.first = 0, .stride = interleaved ? 2 : 1};
  for (const StoredTensor& part : source.parts) {
    pack_part(device, part, place, layout);
    place.first += interleaved ? 1 : static_cast<int>(part.shape[0]);
  }
  return weight;
}

void embed(const Device& device, const Step& step, const int32_t* last_sampled, const Weight& table, Matrix out) {
  launch(device, embed_rows, {dim3(step.rows, ceil_div(out.columns, 2 * kThreads)), kThreads}, step, last_sampled,
         layout_of(table), out);
}

int compiled_architecture() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, embed_rows) == cudaSuccess ? attributes.ptxVersion : 0;
}

}  // namespace isobit::gpu
