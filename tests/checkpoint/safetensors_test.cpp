#include <fmt/ranges.h>

#include <utility>
#include <vector>

#include "base/random.h"
#include "checkpoint/helpers.h"

namespace isobit {
namespace {

template <typename T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string safetensors(const std::string& header, const std::string& data) {
  return bytes_of<uint64_t>({header.size()}) + header + data;
}

std::string entry(std::string_view name, std::string_view dtype, std::string_view shape, size_t begin, size_t end) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", name, dtype, shape, begin, end);
}

// Each tensor is one F32.
std::string scalars(const std::vector<std::pair<std::string, float>>& tensors) {
  std::vector<std::string> entries;
  std::string data;
  for (const auto& [name, value] : tensors) {
    entries.push_back(entry(name, "F32", "[1]", data.size(), data.size() + sizeof value));
    data += bytes_of<float>({value});
  }
  return safetensors(fmt::format("{{{}}}", fmt::join(entries, ",")), data);
}

class SafetensorsTest : public FolderTest {
 protected:
  SafetensorsTest() { write("config.json", R"({"model_type": "llama", "tie_word_embeddings": true})"); }

  std::unique_ptr<Checkpoint> open() const { return Checkpoint::open({.model = folder_}); }
  std::unique_ptr<Checkpoint> open(std::string_view single_file) const {
    write("model.safetensors", single_file);
    return open();
  }
  float scalar(const std::string& name) const { return open()->tensor(name, {1}).decode()[0]; }
  void write_index(std::string_view map) const {
    write("model.safetensors.index.json", fmt::format(R"({{"weight_map": {{{}}}}})", map));
  }
};

TEST_F(SafetensorsTest, ReadsEachTypeAndIgnoresTheRest) {
  const std::string header =
      fmt::format(R"({{"__metadata__":{{"format":"pt"}},{},{},{},{},{}}}  )", entry("other", "U8", "[1]", 0, 1),
                  entry("a", "BF16", "[2]", 1, 5), entry("b", "F16", "[1,2]", 5, 9), entry("empty", "F32", "[0]", 9, 9),
                  entry("c", "F32", "[]", 9, 13));
  const auto checkpoint =
      open(safetensors(header, "x" + bytes_of<uint16_t>({0x3F80, 0xC000, 0x3800, 0x4200}) + bytes_of<float>({0.1F})));
  const StoredTensor first = checkpoint->tensor("a", {2});
  checkpoint->release(first);
  EXPECT_EQ(first.decode(), (std::vector<float>{1, -2}));
  EXPECT_EQ(checkpoint->tensor("b", {1, 2}).decode(), (std::vector<float>{0.5, 3}));
  EXPECT_EQ(checkpoint->tensor("c", {}).decode(), std::vector{0.1F});
  EXPECT_TRUE(fails_with(R"(other has the type "U8")", [&] { checkpoint->tensor("other", {1}); }));
  EXPECT_TRUE(fails_with("shape [1, 2], but config.json calls for [2, 1]", [&] { checkpoint->tensor("b", {2, 1}); }));
  EXPECT_TRUE(fails_with("no tensor d,", [&] { checkpoint->tensor("d", {1}); }));
}

TEST_F(SafetensorsTest, RemovesPrefixes) {
  for (const std::string prefix : {"", "model.", "model.language_model.", "language_model.model."}) {
    write("model.safetensors",
          scalars({{prefix + "norm.weight", 2}, {"mtp.norm.weight", 3}, {"model.visual.norm.weight", 4}}));
    EXPECT_EQ(scalar("norm.weight"), 2) << prefix;
  }
  EXPECT_TRUE(fails_with("stored twice", [&] { open(scalars({{"norm.weight", 1}, {"model.norm.weight", 2}})); }));
}

TEST_F(SafetensorsTest, EmbeddingsStayTiedUnlessTheHeadDiffers) {
  const auto tied = [&](float head) {
    return open(scalars({{"model.embed_tokens.weight", 1}, {"lm_head.weight", head}}))->config().tied_embeddings;
  };
  EXPECT_TRUE(tied(1));
  EXPECT_FALSE(tied(2));
  EXPECT_TRUE(open(scalars({{"lm_head.weight", 3}}))->config().tied_embeddings);
  EXPECT_EQ(scalar("embed_tokens.weight"), 3);
}

TEST_F(SafetensorsTest, TheIndexDecidesWhereATensorIs) {
  write("one", scalars({{"model.norm.weight", 1}, {"model.layers.0.a", 2}}));
  write("two", scalars({{"model.norm.weight", 3}}));
  write_index(R"("model.layers.0.a": "one", "model.norm.weight": "two", "mtp.fc.weight": "absent")");
  EXPECT_EQ(scalar("layers.0.a"), 2);
  EXPECT_EQ(scalar("norm.weight"), 3);
  write_index(R"("model.layers.0.a": "two")");
  EXPECT_TRUE(fails_with(R"(two has no tensor "model.layers.0.a")", [&] { open(); }));
  write_index(R"("model.layers.0.a": "absent")");
  EXPECT_TRUE(fails_with("has no absent, which model.safetensors.index.json lists", [&] { open(); }));
}

TEST_F(SafetensorsTest, AShardCannotLeaveTheFolder) {
  write("one", scalars({{"norm.weight", 1}}));
  const std::string name = std::filesystem::path(folder_).filename();
  for (const std::string& shard : std::vector<std::string>{folder_ + "/one", "../" + name + "/one", "", "one\\u0000"}) {
    write_index(fmt::format(R"("norm.weight": "{}")", shard));
    EXPECT_TRUE(fails_with("inside the model's folder", [&] { open(); })) << shard;
  }
}

TEST_F(SafetensorsTest, EveryTruncationIsReported) {
  const std::string whole = scalars({{"a", 1}, {"b", 2}});
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_TRUE(fails_with("model.safetensors is cut short", [&] { open(whole.substr(0, size)); })) << size;
  }
}

TEST_F(SafetensorsTest, InconsistentFilesAreReported) {
  const auto file = [](const std::string& entries) { return safetensors("{" + entries + "}", "12345678"); };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "is a Git LFS pointer"},
      {"<!DOCTYPE html><html></html>", "is not a safetensors file"},
      {safetensors("[]", ""), "is damaged: its header is not a JSON object"},
      {file(R"("a":)" + std::string(100'000, '[') + std::string(100'000, ']')), "is damaged: its header's entry"},
      {file(entry("a", "F32", "[-2]", 0, 8)), "is damaged: its header's entry"},
      {file(entry("a", "F32", "[2]", 8, 0)), "is damaged: its header's entry"},
      {file(entry("a", "F32", "[3]", 0, 8)), R"(is damaged: "a" has 8 bytes)"},
      {file(entry("a", "F32", "[4611686018427387906]", 0, 8)), R"(is damaged: "a" has 8 bytes)"},
      {file(entry("a", "F32", "[4294967296,4294967296]", 0, 8)), "has the impossible size"},
      {file(entry("a", "F32", "[1]", 0, 4)), "is damaged: it has bytes after"},
      {file(entry("a", "F32", "[2]", 0, 8) + "," + entry("b", "F32", "[1]", 4, 8)), "is damaged: its tensors overlap"}};
  for (const auto& one : cases) EXPECT_TRUE(fails_with("model.safetensors " + one.second, [&] { open(one.first); }));
}

TEST_F(SafetensorsTest, AChangedHeaderGivesAnErrorOrAWholeTensor) {
  constexpr std::string_view kLetters = R"(0189-.e"[]{},: )";
  const std::string whole = scalars({{"a", 1}, {"b", 2}});
  for (uint64_t trial = 0; trial < 500; ++trial) {
    std::string changed = whole;
    changed[random_bits(trial, 0) % whole.size()] = kLetters[random_bits(trial, 1) % kLetters.size()];
    try {
      EXPECT_EQ(open(changed)->tensor("b", {1}).bytes.size(), sizeof(float));
    } catch (const Error& error) {
      EXPECT_NE(std::string_view(error.what()).find(folder_), std::string_view::npos) << error.what();
    }
  }
}

TEST_F(SafetensorsTest, ReadsAsManyTensorsAsTheLargestMixturesHave) {
  std::vector<std::pair<std::string, float>> tensors(100'000);
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = {fmt::format("model.layers.0.experts.{}.weight", i), i};
  write("model.safetensors", scalars(tensors));
  EXPECT_EQ(scalar("layers.0.experts.77777.weight"), 77777);
}

}  // namespace
}  // namespace isobit
