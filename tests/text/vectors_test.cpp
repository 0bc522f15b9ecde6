// Real tokenizers against the outputs of tokenizers and llama.cpp.
#include <cstdlib>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/files.h"
#include "base/json.h"
#include "helpers.h"
#include "text/bpe/spelling.h"
#include "text/text_stream.h"
#include "text/tokenizer.h"
#include "text/tokenizer_json.h"

namespace isobit {
namespace {

using Ids = std::vector<int32_t>;
using Vectors = WithSharedData<>;

void unpack(std::string_view family, const ModelFolder& folder) {
  std::filesystem::copy(kShared / "tokenizers" / family, folder.path());
  const std::string command = fmt::format("xz -df '{}'/*.xz", folder.path().string());
  require(std::system(command.c_str()) == 0, "this test needs xz");  // NOLINT(bugprone-command-processor)
}

std::string read_vectors(const std::string& name) { return read_text(kShared / "tokenizers" / "vectors" / name); }

std::vector<Json> read_cases(const std::string& name) {
  std::istringstream lines(read_vectors(name));
  std::vector<Json> cases;
  for (std::string line; std::getline(lines, line);) cases.push_back(parse_json(line, name));
  return cases;
}

void expect_llama_cpp_ids(const Tokenizer& tokenizer, const std::string& name) {
  constexpr std::string_view kSeparator = "\n__ggml_vocab_test__\n";
  const std::string texts = read_vectors(name + ".inp");
  std::istringstream lines(read_vectors(name + ".out"));
  int count = 0;
  size_t begin = 0;
  for (std::string line; std::getline(lines, line); ++count) {
    const std::string text = texts.substr(begin, texts.find(kSeparator, begin) - begin);
    begin += text.size() + kSeparator.size();
    std::istringstream numbers(line);
    EXPECT_EQ(tokenizer.encode(text, false), Ids(std::istream_iterator<int32_t>(numbers), {})) << text;
  }
  EXPECT_EQ(count, 46);
}

std::unique_ptr<Tokenizer> load_and_check(const std::string& family) {
  const ModelFolder folder;
  unpack(family, folder);
  auto tokenizer = Tokenizer::load(folder.path());
  const std::vector<Json> cases = read_cases(family + ".jsonl");
  EXPECT_EQ(cases.size(), 66);
  for (const Json& item : cases) {
    const Ids ids = item["ids"];
    EXPECT_EQ(tokenizer->encode(item["text"].get<std::string>(), false), ids) << item["text"];
    EXPECT_EQ(tokenizer->decode(ids), item["decoded"].get<std::string>());
    TextStream stream(*tokenizer, {.skip_special_tokens = false});
    std::string streamed;
    for (const int32_t id : ids) streamed += stream.push(id);
    EXPECT_EQ(streamed + stream.finish(), item["decoded"].get<std::string>());
  }
  for (const char* unit : {"a", " ", "\n", "7", "ก้"}) {
    const std::string text = repeat(unit, 200'000);
    EXPECT_TRUE(tokenizer->decode(tokenizer->encode(text, false)) == text) << unit;
  }
  return tokenizer;
}

TEST_F(Vectors, Qwen3) {
  const auto tokenizer = load_and_check("qwen3");
  expect_llama_cpp_ids(*tokenizer, "ggml-vocab-qwen2.gguf");
  EXPECT_EQ(tokenizer->encode("<|im_end|><think>", true), (Ids{151645, 151667}));
  EXPECT_EQ(tokenizer->eos_id(), 151645);
  EXPECT_TRUE(tokenizer->is_special(151645));
  EXPECT_FALSE(tokenizer->is_special(151667));
  EXPECT_EQ(tokenizer->encode(repeat("a", 200'000), false), Ids(25'000, 69440));
}

TEST_F(Vectors, Llama3) {
  const auto tokenizer = load_and_check("llama3.1");
  expect_llama_cpp_ids(*tokenizer, "ggml-vocab-llama-bpe.gguf");
  EXPECT_EQ(tokenizer->encode("", true), Ids{128000});
}

TEST_F(Vectors, Gemma3) {
  const auto tokenizer = load_and_check("gemma3");
  EXPECT_EQ(tokenizer->encode("", true), Ids{2});
  EXPECT_EQ(tokenizer->size(), 262145);
}

// Only the merges of Qwen3.5 are at hand. Ids rebuilt from them are right up to about 96,748.
TokenizerSpec rebuild_qwen35() {
  const ModelFolder qwen3;
  unpack("qwen3", qwen3);
  TokenizerSpec spec = read_tokenizer_json(qwen3.path());
  spec.vocabulary.resize(256);
  spec.merges.clear();
  spec.added_tokens.clear();

  const ModelFolder folder;
  unpack("qwen3.5", folder);
  std::istringstream merges(read_text(folder.path() / "merges.txt"));
  for (std::string left, right; merges >> left >> right;) {
    if (left == "#version:") continue;
    spec.merges.emplace_back(left, right);
    spec.vocabulary.push_back(left + right);
  }
  const Json config = read_json(folder.path() / "tokenizer_config.json");
  spec.pre_tokenizers = {{.pattern = config["pretokenize_regex"]}};
  for (const auto& [id, token] : config["added_tokens_decoder"].items()) {
    spec.added_tokens.push_back({.id = std::stoi(id), .content = token["content"]});
  }
  return spec;
}

TEST_F(Vectors, Qwen35) {
  const Tokenizer tokenizer(rebuild_qwen35());
  const std::vector<Json> cases = read_cases("qwen3.5-pieces.jsonl");
  EXPECT_EQ(cases.size(), 64);
  for (const Json& item : cases) {
    std::vector<std::string> pieces;
    for (const int32_t id : tokenizer.encode(item["text"].get<std::string>(), false)) {
      pieces.emplace_back();
      for (const char byte : tokenizer.token_bytes(id)) pieces.back() += byte_level_letter(byte);
    }
    EXPECT_EQ(Json(pieces), item["pieces"]);
  }
  for (const Json& item : read_cases("qwen3.5-published-ids.jsonl")) {
    const Ids want = item["ids"];
    const Ids got = tokenizer.encode(item["text"].get<std::string>(), false);
    ASSERT_EQ(got.size(), want.size()) << item["text"];
    for (size_t i = 0; i < want.size(); ++i) {
      const int32_t missing_tokens = want[i] > 96'748 && want[i] < 248'044 ? 201 : 0;
      EXPECT_TRUE(got[i] <= want[i] && got[i] >= want[i] - missing_tokens) << item["text"] << " gave " << got[i];
    }
  }
}

TEST_F(Vectors, Llama2FromGguf) {
  const auto tokenizer = Tokenizer::load(kShared / "tokenizers" / "vectors" / "ggml-vocab-llama-spm.gguf");
  expect_llama_cpp_ids(*tokenizer, "ggml-vocab-llama-spm.gguf");
  EXPECT_EQ(tokenizer->encode("Hello</s>", true), (Ids{1, 15043, 2}));
  EXPECT_EQ(tokenizer->decode(Ids{15043, 3186, 13}), "Hello world\n");
}

}  // namespace
}  // namespace isobit
