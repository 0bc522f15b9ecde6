#include <array>
#include <ctime>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/printing.h"

namespace isobit::jinja {
namespace {

Value range(const Value& /*self*/, const Arguments& arguments) {
  const Values given = arguments.bind({"start", "stop", "step"});
  const size_t count = arguments.positional.size();
  const int64_t stop = given[count > 1 ? 1 : 0].integer();
  const int64_t step = count > 2 ? given[2].integer() : 1;
  require(step != 0, "a range's step cannot be zero");
  Values numbers;
  for (int64_t at = count > 1 ? given[0].integer() : 0; step > 0 ? at < stop : at > stop;) {
    require(std::ssize(numbers) < kMaxRange, "a range has more than {} numbers", kMaxRange);
    numbers.emplace_back(at);
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  return numbers;
}

Value dict(const Value& /*self*/, const Arguments& arguments) { return to_entries(arguments); }

Value raise_exception(const Value& /*self*/, const Arguments& arguments) {
  throw Error(to_string(arguments.bind({"message"})[0]));
}

Value strftime_now(const Value& /*self*/, const Arguments& arguments) {
  const Value format = arguments.bind({"format"})[0];
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> text;
  return std::string(text.data(), std::strftime(text.data(), text.size(), format.string().c_str(), &local));
}

}  // namespace

Value find_global(const Value& name) {
  const std::string& text = name.string();
  const Builtin function = text == "range"             ? range
                           : text == "dict"            ? dict
                           : text == "raise_exception" ? raise_exception
                           : text == "strftime_now"    ? strftime_now
                                                       : nullptr;
  return function ? make_function({}, function) : Value::undefined(name);
}

Entries to_entries(const Arguments& arguments) {
  Entries entries;
  for (const Value& source : arguments.positional) {
    for (const Value& pair : source.dict() ? source.dict()->pairs() : source.items()) {
      const Values halves = pair.items();
      require(halves.size() == 2, "expected a key and a value, not {} values", halves.size());
      entries.emplace_back(halves[0], halves[1]);
    }
  }
  for (const auto& [name, value] : arguments.named) entries.emplace_back(name, value);
  return entries;
}

}  // namespace isobit::jinja
