// What a chat template can do, found by rendering small conversations. Matching the model's name or the template's
// source would miss fine-tunes and edited templates.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/constraint.h"
#include "base/json.h"

namespace isobit {

struct ChatFormat {
  // Turns a template's variables into the prompt, or raises Error.
  using Render = std::function<std::string(const Json& variables)>;
  static ChatFormat recognize(const Render& render);

  // Rewrites what the template would refuse, drop or move: a system message becomes a user's, and neighbours are
  // joined. Contents are strings.
  Json fit(Json messages) const;

  // How a reply begins, from the end of a prompt that opens the assistant's turn.
  Constraint::Thinking thinking_after(std::string_view prompt_end) const;
  // Likewise, from the start of the reply that it continues.
  Constraint::Thinking thinking_within(std::string_view reply) const;

  bool reasons = false;
  std::optional<Constraint::CallFormat> calls;
  bool takes_system = false;
  bool takes_late_system = false;
  bool takes_repeated_roles = false;
};

}  // namespace isobit
