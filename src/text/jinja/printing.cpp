#include "text/jinja/printing.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "text/jinja/limits.h"
#include "text/unicode.h"

namespace isobit::jinja {
namespace {

constexpr size_t kAbsent = std::string_view::npos;

// fmt picks the same digits as Python, and changes to an exponent at the same sizes.
std::string float_repr(double value) {
  if (std::isnan(value)) return "nan";
  std::string text = fmt::format("{}", value);
  if (text.find_first_not_of("-0123456789") == kAbsent) text += ".0";
  return text;
}

// Python's unprintable characters are those of the categories Z and C, but for the space.
bool is_printable(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

// Each of `specials` is written as a backslash and its place in `letters`. `escape` writes what else needs it.
template <typename Escape>
void append_quoted(std::string_view text, char quote, std::string_view specials, std::string_view letters,
                   std::string& out, const Escape& escape) {
  out += quote;
  for (; !text.empty(); text.remove_prefix(first_character(text).size())) {
    if (text[0] == quote || text[0] == '\\') {
      out += {'\\', text[0]};
    } else if (const size_t index = specials.find(text[0]); index != kAbsent) {
      out += {'\\', letters[index]};
    } else if (!escape(static_cast<uint32_t>(code_point(first_character(text))))) {
      out += first_character(text);
    }
  }
  out += quote;
}

void append_string_repr(std::string_view text, std::string& out) {
  const char quote = text.find('\'') != kAbsent && text.find('"') == kAbsent ? '"' : '\'';
  append_quoted(text, quote, "\n\r\t", "nrt", out, [&](uint32_t code) {
    if (is_printable(code)) return false;
    out += code < 0x100     ? fmt::format("\\x{:02x}", code)
           : code < 0x10000 ? fmt::format("\\u{:04x}", code)
                            : fmt::format("\\U{:08x}", code);
    return true;
  });
}

void append_repr(const Value& value, std::string& out) {
  const char* separator = "";
  if (value.is_string()) {
    append_string_repr(value.string(), out);
  } else if (const List* list = value.list()) {
    const bool is_tuple = list->kind == ListKind::kTuple;
    out += is_tuple ? '(' : '[';
    for (const Value& item : list->items) append_repr(item, out += std::exchange(separator, ", "));
    out += !is_tuple ? "]" : list->items.size() == 1 ? ",)" : ")";
  } else if (const Dict* dict = value.dict()) {
    out += '{';
    for (const auto& [key, item] : dict->entries()) {
      append_repr(key, out += std::exchange(separator, ", "));
      append_repr(item, out += ": ");
    }
    out += '}';
  } else if (value.is_bool()) {
    out += value.truthy() ? "True" : "False";
  } else if (value.is_number()) {
    out += value.is_float() ? float_repr(value.number()) : std::to_string(value.integer());
  } else {
    out += value.is_none() ? "None" : value.is_undefined() ? "Undefined" : fmt::format("<{}>", value.type_name());
  }
  check_text_size(out.size());
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, std::string& out) : style_(style), out_(out) {}

  void write(const Value& value, int level) {
    if (value.is_string()) {
      write_string(value.string());
    } else if (const List* list = value.list()) {
      write_each("[]", list->items, level, [&](const Value& item) { write(item, level + 1); });
    } else if (const Dict* dict = value.dict()) {
      write_dict(dict->entries(), level);
    } else {
      out_ += scalar(value);
    }
    check_text_size(out_.size());
  }

 private:
  static std::string scalar(const Value& value) {
    if (value.is_none()) return "null";
    if (value.is_bool()) return value.truthy() ? "true" : "false";
    if (!value.is_number()) value.fail_expecting("something that JSON can hold");
    if (std::isinf(value.number())) return value.number() > 0 ? "Infinity" : "-Infinity";
    return std::isnan(value.number()) ? "NaN" : to_string(value);
  }

  void write_string(std::string_view text) {
    append_quoted(text, '"', "\n\r\t\b\f", "nrtbf", out_, [&](uint32_t code) {
      if (code >= ' ' && (!style_.ensure_ascii || code < 0x7F)) return false;
      out_ += code < 0x10000 ? fmt::format("\\u{:04x}", code)
                             : fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
      return true;
    });
  }

  void write_dict(Entries entries, int level) {
    if (style_.sort_keys) std::ranges::stable_sort(entries, KeyOrder(), &Entries::value_type::first);
    write_each("{}", entries, level, [&](const auto& entry) {
      write_string(entry.first.is_string() ? entry.first.string() : scalar(entry.first));
      out_ += style_.key_separator;
      write(entry.second, level + 1);
    });
  }

  template <typename Items, typename Write>
  void write_each(std::string_view brackets, const Items& items, int level, const Write& write_item) {
    out_ += brackets[0];
    for (const auto& item : items) {
      if (&item != &items.front()) out_ += style_.item_separator;
      break_line(level + 1);
      write_item(item);
    }
    if (!items.empty()) break_line(level);
    out_ += brackets[1];
  }

  void break_line(int level) {
    if (!style_.indent) return;
    check_text_size(out_.size() + level * style_.indent->size());
    out_ += '\n';
    for (int i = 0; i < level; ++i) out_ += *style_.indent;
  }

  const JsonStyle& style_;
  std::string& out_;
};

// `directive` is what follows a %.
void append_directive(std::string_view directive, const Value& value, std::string& out) {
  if (directive == "s") return append_string(value, out);
  if (directive == "r") return append_repr(value, out);
  if (directive == "d" || directive == "i") {
    out += value.is_integer() ? std::to_string(value.integer()) : fmt::format("{:.0f}", std::trunc(value.number()) + 0);
    return;
  }
  const bool has_precision = directive.size() == 3 && directive[0] == '.' && directive[1] != '.' && directive[2] == 'f';
  require(directive == "f" || has_precision, "the format %{} is not supported", directive);
  out += fmt::format("{:.{}f}", value.number(), has_precision ? directive[1] - '0' : 6);
}

}  // namespace

std::string to_string(const Value& value) {
  std::string text;
  append_string(value, text);
  return text;
}

void append_string(const Value& value, std::string& text) {
  if (value.is_string()) {
    check_text_size(text.size() + value.string().size());
    text += value.string();
  } else if (!value.is_undefined()) {
    append_repr(value, text);
  }
}

std::string to_json(const Value& value, const JsonStyle& style) {
  std::string text;
  JsonWriter(style, text).write(value, 0);
  return text;
}

std::string percent_format(std::string_view format, const Values& values) {
  std::string out;
  size_t used = 0;
  for (size_t at = format.find('%'); at != kAbsent; at = format.find('%')) {
    out += format.substr(0, at);
    const size_t last = format.find_first_not_of(".0123456789", at + 1);
    require(last != kAbsent, "a format ends too soon");
    const std::string_view directive = format.substr(at + 1, last - at);
    format.remove_prefix(last + 1);
    if (directive == "%") {
      out += '%';
    } else {
      require(used < values.size(), "a format has too few arguments");
      append_directive(directive, values[used++], out);
    }
  }
  require(used == values.size(), "a format has too many arguments");
  out += format;
  return out;
}

std::string brace_format(std::string_view format, const Arguments& arguments) {
  std::string out;
  size_t next = 0;
  for (size_t at = format.find_first_of("{}"); at != kAbsent; at = format.find_first_of("{}")) {
    out += format.substr(0, at);
    format.remove_prefix(at);
    if (format.starts_with("{{") || format.starts_with("}}")) {
      out += format[0];
      format.remove_prefix(2);
      continue;
    }
    const size_t end = format.find('}');
    require(end != 0 && end != kAbsent, "a format has a lone brace");
    const std::string_view field = format.substr(1, end - 1);
    size_t index = field.empty() ? next++ : kAbsent;
    const bool is_index = std::from_chars(field.begin(), field.end(), index).ptr == field.end();
    const Values& positional = arguments.positional;
    const Value* value = is_index && index < positional.size() ? &positional[index] : arguments.find(field);
    require(value != nullptr, "the format field {{{}}} has no argument, or is not supported", field);
    append_string(*value, out);
    format.remove_prefix(end + 1);
  }
  out += format;
  return out;
}

}  // namespace isobit::jinja
