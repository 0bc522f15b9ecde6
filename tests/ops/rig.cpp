#include "ops/rig.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/random.h"

namespace isobit::testing {
namespace {

constexpr std::byte kPoison{0xFF};
constexpr size_t kGuardBytes = 4096;

F32 rounded(float value, F32 /*format*/) { return {value}; }
Bf16 rounded(float value, Bf16 /*format*/) { return Bf16::nearest(value); }
F16 rounded(float value, F16 /*format*/) {
  const auto magnitude = std::bit_cast<uint32_t>(std::abs(value) * 0x1p-112F);
  return {static_cast<uint16_t>((value < 0 ? 0x8000 : 0) | (magnitude + 0x1000) >> 13)};
}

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

StoredTensor Rig::stored(const Floats& values, int columns, Format format) {
  std::vector<std::byte>& bytes = stored_bytes_.emplace_back(stored_bytes(format, std::ssize(values)));
  std::visit(
      [&](auto block) {
        for (size_t i = 0; i < values.size(); ++i) {
          block = rounded(values[i], block);
          std::memcpy(&bytes[i * sizeof(block)], &block, sizeof(block));
        }
      },
      format);
  return {.name = "test", .format = format, .shape = {std::ssize(values) / columns, columns}, .bytes = bytes};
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
  Floats values(size_t{1} * columns * columns);
  for (size_t i = 0; i < values.size(); i += columns + 1) values[i] = 1;
  return ops().pack({.parts = {stored(values, columns, Bf16{})}});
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
