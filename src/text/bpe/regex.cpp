#include "text/bpe/regex.h"

#include <pcre2.h>

#include <array>
#include <cctype>
#include <cstdint>
#include <limits>

#include "base/error.h"
#include "text/unicode.h"

namespace isobit {
namespace {

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// PCRE2's \s also takes U+180E, which Oniguruma's does not.
std::string translate(std::string_view pattern) {
  std::string translated;
  while (!pattern.empty()) {
    const std::string_view item = pattern.substr(0, pattern[0] == '\\' ? 2 : 1);
    translated += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
    pattern.remove_prefix(item.size());
  }
  return translated;
}

// The default limit would refuse a few megabytes of spaces, which take linear time.
pcre2_match_context* without_match_limit() {
  static const std::shared_ptr<pcre2_match_context> context = [] {
    std::shared_ptr<pcre2_match_context> made(pcre2_match_context_create(nullptr), pcre2_match_context_free);
    pcre2_set_match_limit(made.get(), std::numeric_limits<uint32_t>::max());
    return made;
  }();
  return context.get();
}

}  // namespace

Regex::Regex(std::string_view pattern) {
  const std::string translated = translate(pattern);
  int error = 0;
  size_t offset = 0;
  constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(), kOptions, &error,
                            &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail("the pattern {} is not supported: {}", pattern, describe(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // If this fails, pcre2_match interprets the pattern.
}

std::string Regex::escape(std::string_view text) {
  std::string pattern;
  for (const char byte : text) {
    if (std::ispunct(static_cast<unsigned char>(byte))) pattern += '\\';
    pattern += byte;
  }
  return pattern;
}

void Regex::for_each_match(std::string_view text, const std::function<void(size_t, size_t)>& visit) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  const size_t* range = pcre2_get_ovector_pointer(match.get());
  size_t previous_end = std::string_view::npos;
  for (size_t from = 0; from < text.size();) {
    const int status = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                   PCRE2_NO_UTF_CHECK, match.get(), without_match_limit());
    if (status == PCRE2_ERROR_NOMATCH) return;
    if (status < 0) fail("the tokenizer's pattern cannot split this text: {}", describe(status));
    const bool is_empty = range[0] == range[1];
    if (!is_empty || range[1] != previous_end) visit(range[0], range[1]);
    previous_end = range[1];
    from = range[1] + (is_empty ? first_character(text.substr(range[1])).size() : 0);
  }
}

}  // namespace isobit
