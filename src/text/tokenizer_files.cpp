#include "text/tokenizer_files.h"

#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/files.h"

namespace isobit {
namespace {

// Builds a document, except that model.vocab and model.merges go straight into a spec.
class Reader {
 public:
  Reader(const std::filesystem::path& path, Json& document, TokenizerSpec& spec)
      : name_(path.filename()), document_(document), spec_(spec) {}

  bool null() { return put(nullptr); }
  bool boolean(bool value) { return put(value); }
  bool number_integer(int64_t value) { return table_ == Table::kVocabulary ? put_token(value) : put(value); }
  bool number_unsigned(uint64_t value) { return number_integer(static_cast<int64_t>(value)); }
  bool number_float(double value, const std::string& /*text*/) { return put(value); }
  bool string(const std::string& value) { return table_ == Table::kNone ? put(value) : put_merge(value); }
  static bool binary(const Json::binary_t& /*value*/) { return false; }

  bool key(const std::string& name) {
    key_ = name;
    return true;
  }

  bool start_object(size_t /*size*/) {
    if (!at_model_field("vocab")) return open(Json::object());
    table_ = Table::kVocabulary;
    return true;
  }

  bool start_array(size_t /*size*/) {
    if (table_ == Table::kMerges) {
      table_ = Table::kPair;
      halves_.clear();
    } else if (at_model_field("merges")) {
      table_ = Table::kMerges;
    } else {
      open(Json::array());
    }
    return true;
  }

  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) {
    fail("{} is not valid JSON: {}", name_, error.what());
  }

 private:
  enum class Table { kNone, kVocabulary, kMerges, kPair };

  struct Open {
    std::string key;
    Json value;
  };

  bool at_model_field(std::string_view field) const {
    return table_ == Table::kNone && open_.size() == 2 && open_[1].key == "model" && key_ == field;
  }

  void require_well_formed(bool holds) const { require(holds, "{} has a malformed vocab or merges", name_); }

  bool put(Json value) {
    require_well_formed(table_ == Table::kNone);
    if (open_.empty()) {
      document_ = std::move(value);
    } else if (Json& parent = open_.back().value; parent.is_array()) {
      parent.push_back(std::move(value));
    } else if (open_.size() == 1) {
      parent[key_] = std::move(value);
    } else {
      parent.get_ref<Json::object_t&>().emplace_back(key_, std::move(value));  // Skips the search for the key.
    }
    return true;
  }

  bool put_token(int64_t id) {
    if (checked_token_id(id) >= std::ssize(spec_.vocabulary)) spec_.vocabulary.resize(id + 1);
    spec_.vocabulary[id] = key_;
    return true;
  }

  // A merge is a pair of strings, or in older files one string with a space in it.
  bool put_merge(const std::string& text) {
    if (table_ == Table::kPair) {
      halves_.push_back(text);
    } else if (!text.starts_with("#version")) {
      const size_t space = text.find(' ');
      require_well_formed(table_ == Table::kMerges && space != std::string::npos);
      spec_.merges.emplace_back(text.substr(0, space), text.substr(space + 1));
    }
    return true;
  }

  bool open(Json empty) {
    require_well_formed(table_ == Table::kNone);
    require(open_.size() < kMaxJsonDepth, "{} is nested more than {} levels deep", name_, kMaxJsonDepth);
    open_.push_back({key_, std::move(empty)});
    return true;
  }

  bool close() {
    if (table_ == Table::kPair) {
      require_well_formed(halves_.size() == 2);
      spec_.merges.emplace_back(std::move(halves_[0]), std::move(halves_[1]));
      table_ = Table::kMerges;
    } else if (table_ != Table::kNone) {
      table_ = Table::kNone;
    } else {
      Open closed = std::move(open_.back());
      open_.pop_back();
      key_ = std::move(closed.key);
      put(std::move(closed.value));
    }
    return true;
  }

  std::string name_;
  Json& document_;
  TokenizerSpec& spec_;
  std::vector<Open> open_;
  std::string key_;
  Table table_ = Table::kNone;
  std::vector<std::string> halves_;
};

Json read_if_present(const std::filesystem::path& path) {
  TokenizerSpec unused;
  return std::filesystem::exists(path) ? read_tokenizer_file(path, unused) : Json::object();
}

// What a class of transformers takes when the config is silent.
std::map<std::string, std::string> default_tokens(const std::string& name) {
  const std::string end_of_text = "<|endoftext|>";
  if (name == "GPT2Tokenizer") {
    return {{"bos_token", end_of_text}, {"eos_token", end_of_text}, {"unk_token", end_of_text}};
  }
  if (name == "Qwen2Tokenizer") return {{"eos_token", end_of_text}, {"pad_token", end_of_text}};
  if (name == "LlamaTokenizer") return {{"bos_token", "<s>"}, {"eos_token", "</s>"}};
  if (name == "GemmaTokenizer") return {{"bos_token", "<bos>"}, {"eos_token", "<eos>"}, {"pad_token", "<pad>"}};
  return {};
}

}  // namespace

Json read_tokenizer_file(const std::filesystem::path& path, TokenizerSpec& spec) {
  Json document;
  Reader reader(path, document, spec);
  Json::sax_parse(read_text(path), &reader);
  require(document.is_object(), "{} must hold a JSON object", path.filename().string());
  return document;
}

Json read_tokenizer_config(const std::filesystem::path& folder) {
  Json config = read_if_present(folder / "tokenizer_config.json");
  if (!config.contains("added_tokens_decoder")) config.update(read_if_present(folder / "special_tokens_map.json"));
  return config;
}

std::string tokenizer_class(const Json& config) {
  const auto field = config.find("tokenizer_class");
  const std::string name = field != config.end() && field->is_string() ? field->get<std::string>() : "";
  return name.substr(0, name.rfind("Fast"));
}

std::map<std::string, std::string> named_tokens(const Json& config) {
  std::map<std::string, std::string> tokens = default_tokens(tokenizer_class(config));
  const auto collect = [&](const Json& fields) {
    for (const auto& [name, field] : fields.get_ref<const Json::object_t&>()) {
      if (!name.ends_with("_token")) continue;
      const Json& content = field.contains("content") ? field["content"] : field;
      tokens.erase(name);
      if (content.is_string()) tokens[name] = content.get<std::string>();
    }
  };
  collect(config);
  if (const auto extra = config.find("extra_special_tokens"); extra != config.end() && extra->is_object()) {
    collect(*extra);
  }
  return tokens;
}

int32_t checked_token_id(int64_t id) {
  constexpr int64_t kMaxTokens = 1 << 22;
  require(id >= 0 && id < kMaxTokens, "a token's id must be from 0 to {}, not {}", kMaxTokens - 1, id);
  return static_cast<int32_t>(id);
}

}  // namespace isobit
