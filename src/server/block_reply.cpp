#include "server/block_reply.h"

#include <utility>

#include "server/wording.h"

namespace isobit {

BlockReply::BlockReply(OutputFormat format, const Request& request)
    : format_(std::move(format)), parser_(format_), prompt_tokens_(static_cast<int>(request.prompt.size())) {
  require(request.sampling.n == 1, "this protocol has room for one choice; leave n out, or use /v1/chat/completions");
}

std::string BlockReply::whole(std::span<const Output> choices) {
  absorb(choices.front(), /*streamed=*/false);
  return to_text(summary());
}

std::string BlockReply::events(const Output& news) { return absorb(news, /*streamed=*/true); }

std::string BlockReply::absorb(const Output& news, bool streamed) {
  std::string events;
  state_.cached_tokens = news.cached_tokens;
  if (streamed && !std::exchange(begun_, true)) events += begin();
  for (const OutputToken& token : news.tokens) generated_.push_back(token.id);
  for (const Piece& piece : parse_output(parser_, news)) {
    if (blocks_.empty() || !piece.continues(blocks_.back())) {
      if (streamed && !blocks_.empty()) events += close();
      blocks_.push_back({{piece.kind, "", piece.name}, new_id("")});
      if (streamed) events += open();
    }
    blocks_.back().text += piece.text;
    if (streamed && !piece.text.empty()) events += extend(piece.text);
  }
  state_.finish = news.finish;
  state_.stop_string = news.stop_string;
  if (streamed && news.finish && !blocks_.empty()) events += close();
  return events;
}

}  // namespace isobit
