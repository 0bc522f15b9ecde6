#include "server/wording.h"

#include <fmt/ranges.h>
#include <utf8proc.h>

#include <atomic>
#include <cmath>
#include <random>
#include <vector>

#include "base/random.h"

namespace isobit {
namespace {

bool is_utf8(std::string_view bytes) {
  const auto* data = reinterpret_cast<const utf8proc_uint8_t*>(bytes.data());
  return utf8proc_decompose(data, std::ssize(bytes), nullptr, 0, UTF8PROC_STABLE) >= 0;
}

}  // namespace

std::string new_id(std::string_view prefix) {
  static const uint64_t kKey = random_bits(std::random_device()(), std::random_device()());
  static std::atomic<uint64_t> count = 0;
  return fmt::format("{}{:016x}", prefix, random_bits(kKey, count++));
}

std::string data_event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

std::string named_event(std::string_view name, std::string_view data) {
  return fmt::format("event: {}\ndata: {}\n\n", name, data);
}

std::string token_name(const Engine& engine, int32_t id, bool as_id) {
  std::string bytes = as_id || !engine.info().has_tokenizer ? "" : engine.token_bytes(id);
  if (bytes.empty()) return fmt::format("token_id:{}", id);
  if (is_utf8(bytes)) return bytes;
  return fmt::format("bytes:\\x{:02x}", fmt::join(std::vector<uint8_t>(bytes.begin(), bytes.end()), "\\x"));
}

double logprob_number(float logprob) {
  constexpr double kImpossible = -9999;  // OpenAI's stand-in, since JSON has no infinity
  return std::isfinite(logprob) ? logprob : kImpossible;
}

std::string_view finish_name(FinishReason reason) {
  switch (reason) {
    case FinishReason::kStop:
      return "stop";
    case FinishReason::kLength:
      return "length";
    case FinishReason::kAbort:
      return "abort";
    case FinishReason::kError:
      break;
  }
  return "error";
}

}  // namespace isobit
