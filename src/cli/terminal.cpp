#include "cli/terminal.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "base/sizes.h"

namespace isobit {

std::string printable(std::string_view utf8) {
  std::string text;
  for (size_t i = 0; i < utf8.size(); ++i) {
    const auto byte = static_cast<uint8_t>(utf8[i]);
    const auto next = static_cast<uint8_t>(i + 1 < utf8.size() ? utf8[i + 1] : 0);
    if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {
      text += fmt::format("\\u{:04x}", next);
      ++i;
    } else if ((byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7F) {
      text += fmt::format("\\x{:02x}", byte);
    } else {
      text += utf8[i];
    }
  }
  return text;
}

void report(std::string_view label, std::string_view message) {
  std::string line = printable(message);
  std::ranges::replace(line, '\n', ' ');
  std::fputs(fmt::format("{}: {}\n", label, line).c_str(), stderr);
}

void report_engine(const EngineInfo& info) {
  for (const std::string& notice : info.notices) report("notice", notice);
  report("model", fmt::format("{} ({}), {} of {} weights", info.model_name, info.family,
                              format_bytes(info.weight_bytes), info.weight_formats));
  report("device", fmt::format("{}, dtype {}", info.device, info.dtype));
  report("cache", fmt::format("{} for {} tokens; up to {} sequences of {} tokens", format_bytes(info.cache_bytes),
                              info.cache_tokens, info.max_num_seqs, info.max_model_len));
}

}  // namespace isobit
