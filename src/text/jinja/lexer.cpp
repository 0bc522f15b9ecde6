#include "text/jinja/lexer.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <utility>

#include "base/error.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace isobit::jinja {
namespace {

using Kind = Token::Kind;

constexpr size_t kAbsent = std::string_view::npos;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_name_byte(char c) { return c == '_' || std::isalnum(static_cast<unsigned char>(c)); }

// Jinja reads every kind of line ending as \n, and drops the last.
std::string unify_newlines(std::string_view source) {
  std::string text = replace(replace(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() {
    for (size_t at = find_opening(0); at != kAbsent; at = find_opening(0)) {
      const char opening = read_text(at);
      if (opening == '#') {
        skip_comment();
      } else if (opening == '{') {
        read_code(Kind::kOutputBegin, Kind::kOutputEnd, "}}");
      } else if (const size_t length = bare_tag_length(rest_, "raw")) {
        read_raw(length);
      } else {
        read_code(Kind::kTagBegin, Kind::kTagEnd, "%}");
      }
    }
    if (!rest_.empty()) emit(Kind::kText, rest_);
    emit(Kind::kEnd, "the end of the template");
    return std::move(tokens_);
  }

 private:
  char peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }
  void emit(Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  std::string_view take(size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    line_ += std::ranges::count(taken, '\n');
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void skip_space() { take(rest_.size() - trim_start(rest_, is_python_space).size()); }

  size_t find_opening(size_t from) const {
    for (size_t at = rest_.find('{', from); at != kAbsent; at = rest_.find('{', at + 1)) {
      if (peek(at + 1) == '{' || peek(at + 1) == '%' || peek(at + 1) == '#') return at;
    }
    return kAbsent;
  }

  size_t opening_length(size_t at) const { return peek(at + 2) == '-' || peek(at + 2) == '+' ? 3 : 2; }

  // Takes the text before an opening and the opening too, whose second character it returns.
  char read_text(size_t length) {
    const char opening = peek(length + 1);
    const char sign = peek(length + 2);
    std::string_view text = rest_.substr(0, length);
    if (sign == '-') {
      text = trim_end(text, is_python_space);
    } else if (sign != '+' && opening != '{') {
      const size_t last_line = text.rfind('\n') + 1;
      const bool starts_line = last_line > 0 || rest_.size() == source_.size() || *(rest_.data() - 1) == '\n';
      if (starts_line && strip(text.substr(last_line)).empty()) text = text.substr(0, last_line);
    }
    if (!text.empty()) emit(Kind::kText, text);
    take(length + opening_length(length));
    return opening;
  }

  static size_t closing_length(std::string_view text, std::string_view closing) {
    const size_t sign = text.starts_with('-') || (text.starts_with('+') && closing != "}}") ? 1 : 0;
    return text.substr(sign).starts_with(closing) ? sign + closing.size() : 0;
  }

  // Takes text that ends in a closing, and the white space that the closing claims.
  void close(size_t length, bool trims_newline) {
    const std::string_view taken = take(length);
    const char sign = length > 2 ? taken[length - 3] : ' ';
    if (sign == '-') {
      skip_space();
    } else if (sign != '+' && trims_newline && peek() == '\n') {
      take(1);
    }
  }

  // The length of "name %}" at the front of the text, or 0.
  static size_t bare_tag_length(std::string_view text, std::string_view name) {
    std::string_view rest = trim_start(text, is_python_space);
    if (!rest.starts_with(name)) return 0;
    rest = trim_start(rest.substr(name.size()), is_python_space);
    const size_t closing = closing_length(rest, "%}");
    return closing == 0 ? 0 : text.size() - rest.size() + closing;
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == kAbsent) fail_at(line_, "a comment is never closed");
    close(end + 2, true);
  }

  void read_raw(size_t tag_length) {
    close(tag_length, false);
    for (size_t at = rest_.find("{%"); at != kAbsent; at = rest_.find("{%", at + 1)) {
      if (const size_t length = bare_tag_length(rest_.substr(at + opening_length(at)), "endraw")) {
        read_text(at);
        return close(length, true);
      }
    }
    fail_at(line_, "raw has no endraw");
  }

  void read_code(Kind begin, Kind end, std::string_view closing) {
    emit(begin, "");
    const int first_line = line_;
    open_braces_ = 0;
    for (skip_space(); open_braces_ > 0 || closing_length(rest_, closing) == 0; skip_space()) {
      if (rest_.empty()) fail_at(first_line, fmt::format("'{}' is missing", closing));
      read_token();
    }
    emit(end, closing);
    close(closing_length(rest_, closing), end == Kind::kTagEnd);
  }

  void read_token() {
    if (is_digit(peek())) return read_number();
    if (peek() == '"' || peek() == '\'') return read_string();
    if (is_name_byte(peek())) {
      return emit(Kind::kName, take(std::ranges::find_if_not(rest_, is_name_byte) - rest_.begin()));
    }
    for (const std::string_view pair : {"**", "//", "==", "!=", "<=", ">="}) {
      if (rest_.starts_with(pair)) return emit(Kind::kSymbol, take(2));
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(peek()) == kAbsent) {
      fail_at(line_, fmt::format("unexpected '{}'", first_character(rest_)));
    }
    open_braces_ += (peek() == '{') - (peek() == '}');
    emit(Kind::kSymbol, take(1));
  }

  size_t end_of_digits(size_t at) const {
    while (is_digit(peek(at)) || (peek(at) == '_' && is_digit(peek(at + 1)))) ++at;
    return at;
  }

  void read_number() {
    const size_t whole = end_of_digits(0);
    size_t end = whole;
    if (*(rest_.data() - 1) != '.') {  // In rows.0.1 the numbers are indices.
      if (peek(end) == '.' && is_digit(peek(end + 1))) end = end_of_digits(end + 1);
      const size_t exponent = end + (peek(end + 1) == '-' || peek(end + 1) == '+' ? 2 : 1);
      if ((peek(end) == 'e' || peek(end) == 'E') && is_digit(peek(exponent))) end = end_of_digits(exponent);
    }
    emit(end == whole ? Kind::kInteger : Kind::kFloat, replace(take(end), "_", ""));
  }

  void read_string() {
    const int first_line = line_;
    const char quote = take(1)[0];
    std::string text;
    while (peek() != quote) {
      if (rest_.empty()) fail_at(first_line, "a string is never closed");
      if (const char c = take(1)[0]; c == '\\') {
        read_escape(text);
      } else {
        text += c;
      }
    }
    take(1);
    emit(Kind::kString, text);
  }

  // As in Python, an escape that means nothing keeps its backslash.
  void read_escape(std::string& text) {
    constexpr std::string_view kLetters = "abfnrtv\\'\"";
    constexpr std::string_view kMeanings = "\a\b\f\n\r\t\v\\'\"";
    const char letter = peek();
    if (const size_t index = kLetters.find(letter); index != kAbsent) {
      text += kMeanings[index];
      take(1);
    } else if (letter == '\n') {
      take(1);
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
      take(1);
      read_code_point(letter == 'x' ? 2 : letter == 'u' ? 4 : 8, 16, text);
    } else if (letter >= '0' && letter <= '7') {
      read_code_point(std::min<size_t>(3, rest_.find_first_not_of("01234567")), 8, text);
    } else {
      text += '\\';
    }
  }

  void read_code_point(size_t length, int base, std::string& text) {
    const std::string_view digits = take(length);
    uint32_t code = 0;
    const bool parsed = std::from_chars(digits.begin(), digits.end(), code, base).ptr == digits.end();
    if (!parsed || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      fail_at(line_, "an escape in a string names no character");
    }
    append_utf8(code, text);
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  int open_braces_ = 0;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  require_utf8(source, "the chat template");
  const std::string text = unify_newlines(source);
  return Lexer(text).run();
}

void fail_at(int line, std::string_view message) { fail("chat template, line {}: {}", line, message); }

}  // namespace isobit::jinja
