// JSON that keeps key order, since chat templates print objects. Key look-up is linear: large maps, such as a
// vocabulary, are read another way. Code that uses a value also includes <nlohmann/json.hpp>, which is slow to compile.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace isobit {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxJsonDepth = 256;
constexpr int kMaxJsonKeys = 16384;  // in one object

// Errors name `what` the text is.
Json parse_json(std::string_view text, std::string_view what);
Json read_json(const std::filesystem::path& path);

}  // namespace isobit
