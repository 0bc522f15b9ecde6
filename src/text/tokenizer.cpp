#include "text/tokenizer.h"

#include "base/error.h"
#include "text/bpe/added_tokens.h"
#include "text/bpe/merger.h"
#include "text/bpe/spelling.h"
#include "text/bpe/text_pipeline.h"
#include "text/tokenizer_gguf.h"
#include "text/tokenizer_json.h"
#include "text/unicode.h"

namespace isobit {
namespace {

// Positions in a word are 32-bit, and normalizing can lengthen the text elevenfold.
constexpr size_t kMaxTextBytes = size_t{128} << 20;

}  // namespace

class Tokenizer::Encoder {
 public:
  explicit Encoder(const TokenizerSpec& spec)
      : normalizers_(spec.normalizers),
        pre_tokenizers_(spec.pre_tokenizers),
        merger_(spec),
        prefix_ids_(spec.prefix_ids),
        suffix_ids_(spec.suffix_ids) {
    for (const AddedToken& token : spec.added_tokens) {
      (token.normalized ? normalized_tokens_ : verbatim_tokens_).add(text_of(token), token);
    }
  }

  std::string text_of(const AddedToken& token) const {
    std::string text = token.content;
    if (token.normalized) normalizers_.run({token.content}, [&](Piece piece) { text = piece.text; });
    return text;
  }

  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens) const {
    std::vector<int32_t> ids;
    if (add_special_tokens) ids = prefix_ids_;
    Merger::Scratch scratch;
    const PieceSink merge = [&](Piece word) { merger_.encode(word.text, scratch, ids); };
    const PieceSink cut_into_words = [&](Piece piece) { pre_tokenizers_.run(piece, merge); };
    const PieceSink find_tokens = [&](Piece piece) { normalized_tokens_.split(piece, ids, cut_into_words); };
    verbatim_tokens_.split({text, true}, ids, [&](Piece piece) { normalizers_.run(piece, find_tokens); });
    if (add_special_tokens) ids.insert(ids.end(), suffix_ids_.begin(), suffix_ids_.end());
    return ids;
  }

 private:
  AddedTokens verbatim_tokens_;
  TextPipeline normalizers_;
  AddedTokens normalized_tokens_;
  TextPipeline pre_tokenizers_;
  Merger merger_;
  std::vector<int32_t> prefix_ids_;
  std::vector<int32_t> suffix_ids_;
};

std::unique_ptr<Tokenizer> Tokenizer::load(const std::filesystem::path& source) {
  const bool is_gguf = std::filesystem::is_regular_file(source);
  const std::optional<TokenizerSpec> gguf = is_gguf ? read_gguf_tokenizer(GgufFile(source)) : std::nullopt;
  if (!gguf && (source.empty() || !std::filesystem::exists(source / "tokenizer.json"))) return nullptr;
  try {
    return gguf ? std::make_unique<Tokenizer>(*gguf) : std::make_unique<Tokenizer>(read_tokenizer_json(source));
  } catch (const Error& error) {
    fail("cannot load the tokenizer in {}: {}", source.string(), error.what());
  }
}

Tokenizer::Tokenizer(const TokenizerSpec& spec)
    : encoder_(std::make_unique<Encoder>(spec)),
      eos_id_(spec.eos_id),
      strips_leading_space_(spec.strips_leading_space) {
  tokens_.reserve(spec.vocabulary.size() + spec.added_tokens.size());
  for (const std::string& token : spec.vocabulary) {
    tokens_.push_back({spec.byte_level ? read_byte_level(token) : read_sentencepiece(token, spec.byte_fallback)});
  }
  for (const AddedToken& token : spec.added_tokens) {
    if (token.id >= size()) tokens_.resize(token.id + 1);
    const std::string text = encoder_->text_of(token);
    tokens_[token.id] = {spec.byte_level ? text : read_sentencepiece(text, spec.byte_fallback), token.special};
  }
}

Tokenizer::~Tokenizer() = default;

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  require(text.size() <= kMaxTextBytes, "the text has {} bytes; at most {} can be tokenized", text.size(),
          kMaxTextBytes);
  require_utf8(text, "the text");
  return encoder_->encode(text, add_special_tokens);
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::string bytes;
  for (const int32_t id : ids) bytes += token_bytes(id);
  if (strips_leading_space_ && bytes.starts_with(' ')) bytes.erase(0, 1);
  return replace_invalid_utf8(bytes);
}

std::string_view Tokenizer::token_bytes(int32_t id) const {
  return id >= 0 && id < size() ? tokens_[id].bytes : std::string_view();
}

bool Tokenizer::is_special(int32_t id) const { return id >= 0 && id < size() && tokens_[id].special; }

}  // namespace isobit
