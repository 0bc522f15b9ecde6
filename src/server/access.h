// Who may use the server: the API key, and the rule that keeps web pages from driving it through a visitor's browser.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/http.h"

namespace isobit {

struct AccessPolicy {
  std::string api_key;                       // none if empty
  std::vector<std::string> allowed_origins;  // besides the server's own; "*" is any
  bool loopback = true;                      // whether the server listens on this machine alone

  // A Service's screen.
  std::optional<HttpResponse> operator()(const HttpRequest& request, Headers& answer_headers) const;
};

}  // namespace isobit
