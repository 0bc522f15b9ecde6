// Python's operations on strings, for UTF-8.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace isobit::jinja {

bool is_python_space(char32_t code);
std::string_view strip(std::string_view text);

int64_t count_characters(std::string_view text);

// Where a character starts, or the text's size if it has too few.
size_t byte_offset(std::string_view text, int64_t index);

// Like string_view::find, but in linear time.
size_t find(std::string_view text, std::string_view part, size_t from = 0);

// A negative limit is none.
std::string replace(std::string_view text, std::string_view from, std::string_view to, int64_t limit = -1);

// An empty separator means runs of white space.
std::vector<std::string_view> split(std::string_view text, std::string_view separator, int64_t limit);
std::vector<std::string_view> split_from_end(std::string_view text, std::string_view separator, int64_t limit);
std::vector<std::string_view> split_lines(std::string_view text);

std::string upper(std::string_view text);
std::string lower(std::string_view text);
std::string capitalize(std::string_view text);

// Capitalizes each word. Words are what lies between characters that `separates`.
std::string title(std::string_view text, bool (*separates)(char32_t));
bool is_uncased(char32_t code);

}  // namespace isobit::jinja
