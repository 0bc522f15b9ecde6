#include "server/access.h"

#include <algorithm>
#include <cctype>

namespace isobit {
namespace {

bool is_own_origin(std::string_view origin, std::string_view host, bool loopback) {
  if (origin != fmt::format("http://{}", host) && origin != fmt::format("https://{}", host)) return false;
  // A foreign site can point its own name at 127.0.0.1, and then Origin and Host agree.
  const std::string_view name = host.ends_with(']') ? host : host.substr(0, host.rfind(':'));
  return !loopback || name == "localhost" || name == "127.0.0.1" || name == "[::1]";
}

// Takes the same time wherever the two differ.
bool matches_secret(std::string_view given, std::string_view secret) {
  size_t difference = given.size() ^ secret.size();
  for (size_t i = 0; i < given.size(); ++i) difference |= static_cast<uint8_t>(given[i] ^ secret[i % secret.size()]);
  return difference == 0;
}

std::string_view bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "bearer ";
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  const bool is_bearer = std::ranges::equal(authorization.substr(0, kScheme.size()), kScheme, {}, lower);
  return is_bearer ? authorization.substr(kScheme.size()) : "";
}

}  // namespace

std::optional<HttpResponse> AccessPolicy::operator()(const HttpRequest& request, Headers& answer_headers) const {
  const std::string_view origin = request.header("origin");
  if (!origin.empty() && !is_own_origin(origin, request.header("host"), loopback)) {
    if (std::ranges::none_of(allowed_origins, [&](const auto& it) { return it == origin || it == "*"; })) {
      throw HttpError(403, fmt::format("pages from {:.200} may not use this server; see --allowed-origins", origin));
    }
    answer_headers["Access-Control-Allow-Origin"] = origin;
    answer_headers["Vary"] = "Origin";
    if (request.method == "OPTIONS") {
      answer_headers["Access-Control-Allow-Methods"] = "GET, POST";
      answer_headers["Access-Control-Allow-Headers"] = request.header("access-control-request-headers");
      return HttpResponse{.content_type = "text/plain"};
    }
  }
  if (!api_key.empty() && request.needs_key &&
      !matches_secret(bearer_token(request.header("authorization")), api_key) &&
      !matches_secret(request.header("x-api-key"), api_key)) {
    answer_headers["WWW-Authenticate"] = "Bearer";
    throw HttpError(401, "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'");
  }
  return std::nullopt;
}

}  // namespace isobit
