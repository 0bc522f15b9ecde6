#include "ops/rig.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/random.h"
#include "base/sizes.h"
#include "formats/random_blocks.h"

namespace isobit::testing {
namespace {

constexpr std::byte kPoison{0xFF};
constexpr size_t kGuardBytes = 4096;

}  // namespace

Floats normal_values(size_t count, uint64_t seed, float deviation, float mean) {
  Floats values(count);
  const uint64_t key = random_bits(seed, 0);
  for (size_t i = 0; i < count; ++i) {
    // Three uniform numbers are near enough, and quick.
    const uint64_t bits = random_bits(key, i);
    const auto sum = static_cast<float>((bits & 0x1FFFFF) + (bits >> 21 & 0x1FFFFF) + (bits >> 43));
    values[i] = mean + deviation * 0.99F * (sum * 0x1p-20F - 3);
  }
  return values;
}

void Rig::copy(void* to, const void* from, size_t bytes) {
  ops().copy(to, from, bytes);
  ops().fence()();
}

std::byte* Rig::poisoned(size_t bytes) {
  const std::vector<std::byte> poison(bytes + kGuardBytes, kPoison);
  std::byte* data = buffers_.emplace_back(ops().allocate(poison.size())).get();
  copy(data, poison.data(), poison.size());
  guards_.push_back(data + bytes);
  return data;
}

bool Rig::guards_intact() {
  return std::ranges::all_of(guards_, [&](const std::byte* guard) {
    return download(guard, kGuardBytes) == std::vector(kGuardBytes, kPoison);
  });
}

Matrix Rig::matrix(int rows, int columns) {
  return {reinterpret_cast<float*>(poisoned(sizeof(float) * rows * columns)), rows, columns};
}

Matrix Rig::matrix(const Floats& values, int columns) {
  return {upload(values), static_cast<int>(values.size() / columns), columns};
}

StoredTensor Rig::random_matrix(int rows, int columns, const Format& format, uint64_t seed, float deviation) {
  std::vector<std::byte>& bytes = stored_bytes_.emplace_back(stored_bytes(format, int64_t{rows} * columns));
  StoredTensor tensor{.name = "test", .format = format, .shape = {rows, columns}, .bytes = bytes};
  std::visit(
      [&]<typename Block>(const Block&) {
        if constexpr (requires { Block::nearest(0); }) {
          const Floats values = normal_values(size_t{1} * rows * columns, seed, deviation);
          std::ranges::transform(values, reinterpret_cast<Block*>(bytes.data()), Block::nearest);
        } else {
          fill_random_blocks(format, deviation, seed, bytes);
        }
      },
      format);
  if (std::holds_alternative<Fp8>(format)) {
    // Blocks, channels or the whole tensor, by the seed.
    ScaleGrid& grid = tensor.scales;
    grid.tile_rows = std::array{128, 1, rows}[seed % 3];
    grid.tile_columns = seed % 3 == 0 ? 128 : columns;
    grid.columns = ceil_div(columns, grid.tile_columns);
    const auto usual = static_cast<float>(deviation / kRandomFp8Rms);
    grid.values = normal_values(size_t{1} * ceil_div(rows, grid.tile_rows) * grid.columns, seed, usual / 4, usual);
  }
  return tensor;
}

Operand Rig::operand(int rows, const Weight& consumer) {
  return {poisoned(ops().operand_bytes(rows, consumer.inputs)), rows, consumer.inputs, consumer.input_encoding};
}

Operand Rig::operand(const Floats& values, const Weight& consumer) {
  const Matrix x = matrix(values, consumer.inputs);
  const Operand out = operand(x.rows, consumer);
  ops().rms_norm(x, nullptr, {}, out);
  return out;
}

std::unique_ptr<Weight> Rig::identity(int columns) {
  std::vector<std::byte>& bytes = stored_bytes_.emplace_back(sizeof(Bf16) * columns * columns);
  for (int i = 0; i < columns; ++i) reinterpret_cast<Bf16*>(bytes.data())[i * (columns + 1)] = Bf16::nearest(1);
  return ops().pack({.parts = {{.name = "identity", .format = Bf16{}, .shape = {columns, columns}, .bytes = bytes}}});
}

Floats Rig::product(Operand x, const Weight& weight) {
  const Matrix out = matrix(x.rows, weight.outputs);
  ops().linear(x, weight, nullptr, out);
  return read(out);
}

Step Rig::step(const std::vector<SpanPlan>& plans, const std::vector<int32_t>& ids) {
  std::vector<Token> tokens;
  std::vector<Span> spans;
  std::vector<int32_t> pages;
  std::vector<Span>& prompt_spans = prompt_spans_.emplace_back();
  Step step{};
  for (const SpanPlan& plan : plans) {
    const Span span{step.rows, plan.rows, plan.position, plan.slot, static_cast<int32_t>(pages.size())};
    for (int i = 0; i < plan.rows; ++i, ++step.rows) {
      tokens.push_back({ids.empty() ? 0 : ids[step.rows], plan.position + i, static_cast<int32_t>(spans.size())});
    }
    spans.push_back(span);
    pages.insert(pages.end(), plan.pages.begin(), plan.pages.end());
    if (plan.generated) {
      ++step.generated_spans;
      step.generated_rows += plan.rows;
    } else {
      prompt_spans.push_back(span);
    }
  }
  step.tokens = upload(tokens);
  step.spans = upload(spans);
  step.pages = upload(pages);
  step.prompt_spans = prompt_spans;
  return step;
}

}  // namespace isobit::testing
