#include "text/text_stream.h"

#include <random>

#include "helpers.h"
#include "text/bpe/spelling.h"
#include "text/tokenizer_spec.h"

namespace isobit {
namespace {

constexpr int32_t kHa = 256;
constexpr int32_t kLt = 257;
constexpr int32_t kAroundHalt = 258;
constexpr int32_t kSpecial = 259;
constexpr int32_t kThink = 260;

// Ids below 256 are bytes.
const Tokenizer& tokenizer() {
  static const Tokenizer instance([] {
    TokenizerSpec spec{.byte_level = true};
    for (int byte = 0; byte < 256; ++byte) spec.vocabulary.push_back(byte_level_letter(byte));
    spec.vocabulary.insert(spec.vocabulary.end(), {"HA", "LT", "aHALTb"});
    spec.added_tokens = {{kSpecial, "<end>", true}, {kThink, "<think>"}};
    return spec;
  }());
  return instance;
}

TEST(TextStream, StopOverTwoTokensNeverLeaks) {
  TextStream stream(tokenizer(), {.stop = {"HALT"}});
  EXPECT_EQ(stream.push('x'), "x");
  EXPECT_EQ(stream.push(kHa), "");
  EXPECT_EQ(stream.push(kLt), "");
  EXPECT_EQ(stream.stopped_at(), "HALT");
  EXPECT_EQ(stream.push('y'), "");
  EXPECT_EQ(stream.finish(), "");
}

TEST(TextStream, StartOfAStopIsDeliveredOnceItIsNone) {
  TextStream stream(tokenizer(), {.stop = {"HALT"}});
  EXPECT_EQ(stream.push(kHa), "");
  EXPECT_EQ(stream.push(kHa), "HA");
  EXPECT_EQ(stream.finish(), "HA");
  EXPECT_EQ(stream.stopped_at(), std::nullopt);
}

TEST(TextStream, StopThatNeverOccursDelaysNothing) {
  TextStream stream(tokenizer(), {.stop = {repeat("#", 20), ""}});
  for (const int32_t id : {kHa, kLt, kAroundHalt}) EXPECT_EQ(stream.push(id), tokenizer().token_bytes(id));
  EXPECT_EQ(stream.finish(), "");
}

TEST(TextStream, StopInsideATokenCutsIt) {
  EXPECT_EQ(TextStream(tokenizer(), {.stop = {"b", "LT", "HALT"}}).push(kAroundHalt), "a");
  EXPECT_EQ(TextStream(tokenizer(), {.stop = {"HALT"}, .include_stop = true}).push(kAroundHalt), "aHALT");
}

TEST(TextStream, StopCountsOnlyOnceItMay) {
  TextStream stream(tokenizer(), {.stop = {"HALT"}});
  EXPECT_EQ(stream.push(kAroundHalt, false), "aHALTb");
  EXPECT_EQ(stream.push(kHa, false), "");
  EXPECT_EQ(stream.push(kLt), "");
  EXPECT_EQ(stream.stopped_at(), "HALT");
}

TEST(TextStream, SkipsOnlySpecialTokens) {
  TextStream skipping(tokenizer(), {.skip_special_tokens = true});
  EXPECT_EQ(skipping.push(kSpecial), "");
  EXPECT_EQ(skipping.push(kThink), "<think>");
  EXPECT_EQ(TextStream(tokenizer(), {.skip_special_tokens = false}).push(kSpecial), "<end>");
}

TEST(TextStream, EmojiComesWholeOrIsReplaced) {
  TextStream stream(tokenizer(), {});
  for (const int32_t id : {0xF0, 0x9F, 0x99}) EXPECT_EQ(stream.push(id), "");
  EXPECT_EQ(stream.push(0x82), "🙂");
  for (const int32_t id : {0xF0, 0x9F}) EXPECT_EQ(stream.push(id), "");
  EXPECT_EQ(stream.finish(), "\uFFFD");
}

TEST(TextStream, RandomStreamsEqualTheWholeTextCutAtTheStop) {
  constexpr int32_t kIds[] = {'a', 'a', 'a', 'b', 0xC3, 0xA9, 0xF0, 0x9F, 0x99};
  std::mt19937 random(1);
  for (int round = 0; round < 3000; ++round) {
    std::string stop;
    for (int length = 1 + random() % 4; length > 0; --length) stop += random() % 3 ? "a" : random() % 2 ? "b" : "é";
    std::vector<int32_t> ids(random() % 30);
    for (int32_t& id : ids) id = kIds[random() % std::size(kIds)];

    TextStream stream(tokenizer(), {.stop = {stop}});
    std::string streamed;
    for (const int32_t id : ids) {
      const std::string event = stream.push(id);
      ASSERT_NO_THROW(tokenizer().encode(event, false));
      streamed += event;
    }
    const std::string whole = tokenizer().decode(ids);
    ASSERT_EQ(streamed + stream.finish(), whole.substr(0, whole.find(stop)));
    ASSERT_EQ(stream.stopped_at().has_value(), whole.find(stop) != std::string::npos);
  }
}

}  // namespace
}  // namespace isobit
