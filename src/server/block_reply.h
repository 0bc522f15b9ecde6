// For the protocols whose answer is one list of blocks, each of which a stream opens, extends and closes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "server/conversation.h"
#include "server/generation.h"

namespace isobit {

class BlockReply : public Reply {
 public:
  BlockReply(OutputFormat format, const Request& request);

  std::string whole(std::span<const Output> choices) final;
  std::string events(const Output& news) final;

 protected:
  struct Block : Piece {
    std::string id;  // 16 hex digits
  };

  virtual Json summary() const = 0;
  // Each returns events. All but the first concern the last block.
  virtual std::string begin() = 0;
  virtual std::string open() = 0;
  virtual std::string extend(const std::string& text) = 0;
  virtual std::string close() = 0;

  const std::vector<Block>& blocks() const { return blocks_; }
  // The last event, without its text and tokens.
  const Output& state() const { return state_; }
  const std::vector<int32_t>& generated() const { return generated_; }
  int prompt_tokens() const { return prompt_tokens_; }
  bool has_calls() const { return parser_.calls() > 0; }

 private:
  std::string absorb(const Output& news, bool streamed);

  OutputFormat format_;
  OutputParser parser_;
  int prompt_tokens_;
  std::vector<int32_t> generated_;
  std::vector<Block> blocks_;
  Output state_;
  bool begun_ = false;
};

}  // namespace isobit
