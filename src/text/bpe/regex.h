// A tokenizer's regular expression, compiled to machine code by PCRE2.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace isobit {

class Regex {
 public:
  // The pattern is in Oniguruma's dialect, as in tokenizer.json.
  explicit Regex(std::string_view pattern);

  // A pattern that matches just this text.
  static std::string escape(std::string_view text);

  // Thread-safe. Takes valid UTF-8.
  void for_each_match(std::string_view text, const std::function<void(size_t begin, size_t end)>& visit) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace isobit
