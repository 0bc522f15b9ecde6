#include "checkpoint/hub/http.h"

#include <curl/curl.h>

#include <array>
#include <charconv>
#include <exception>
#include <utility>

#include "base/error.h"

namespace isobit {
namespace {

constexpr int kMaxRedirects = 10;
constexpr long kReceiveBufferBytes = 1 << 20;

using CurlText = std::unique_ptr<char, decltype(&curl_free)>;

std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  std::string origin;
  for (const CURLUPart part : {CURLUPART_SCHEME, CURLUPART_HOST, CURLUPART_PORT}) {
    char* text = nullptr;
    if (curl_url_get(parsed.get(), part, &text, CURLU_DEFAULT_PORT) != CURLUE_OK) return "";
    origin.append(CurlText(text, curl_free).get()).push_back(' ');
  }
  return origin;
}

std::string header(CURL* curl, const char* name) {
  curl_header* found = nullptr;
  return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &found) == CURLHE_OK ? found->value : "";
}

int status_of(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

std::optional<uint64_t> leading_number(std::string_view text) {
  uint64_t number = 0;
  if (std::from_chars(text.begin(), text.end(), number).ec != std::errc()) return std::nullopt;
  return number;
}

std::string bare_etag(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

HubReply read_reply(CURL* curl) {
  const int status = status_of(curl);
  const std::string linked_etag = header(curl, "X-Linked-Etag");
  HubReply reply{.status = status,
                 .problem = status >= 400 ? fmt::format("HTTP status {}", status) : "",
                 .may_pass = status >= 500 || status == 408 || status == 429,
                 .error_code = header(curl, "X-Error-Code"),
                 .commit = header(curl, "X-Repo-Commit"),
                 .etag = bare_etag(linked_etag.empty() ? header(curl, "ETag") : linked_etag),
                 .size = leading_number(header(curl, "X-Linked-Size"))};
  if (!reply.size && status == 200) reply.size = leading_number(header(curl, "Content-Length"));
  return reply;
}

HubReply broken_reply(CURLcode code, std::string_view detail) {
  HubReply reply{.problem = std::string(detail.empty() ? curl_easy_strerror(code) : detail)};
  const bool untrusted = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
  if (untrusted) reply.problem += "; CURL_CA_BUNDLE names the certificates to trust";
  reply.may_pass = !untrusted && code != CURLE_UNSUPPORTED_PROTOCOL && code != CURLE_URL_MALFORMAT;
  return reply;
}

// Passes on the body of a successful response, and drops any other.
struct Body {
  CURL* curl;
  const HubConnection::Sink* sink;
  std::optional<uint64_t> offset;
  std::exception_ptr error;
  bool has_enough = false;

  static size_t receive(char* data, size_t /*one*/, size_t size, void* self) {
    auto& body = *static_cast<Body*>(self);
    try {
      body.pass_on({data, size});
      return size;
    } catch (const HubConnection::Enough&) {
      body.has_enough = true;
      return CURL_WRITEFUNC_ERROR;
    } catch (...) {
      body.error = std::current_exception();
      return CURL_WRITEFUNC_ERROR;
    }
  }

  void pass_on(std::string_view bytes) {
    const int status = status_of(curl);
    if (status != 200 && status != 206) return;
    if (!offset) {
      const std::string range = header(curl, "Content-Range");  // "bytes FIRST-LAST/SIZE"
      offset = status == 200 ? 0 : leading_number(range.substr(range.find(' ') + 1));
      if (!offset) fail("the hub sent part of a file with the malformed range {:?}", range);
    }
    (*sink)(*offset, bytes);
    *offset += bytes.size();
  }
};

}  // namespace

HubConnection::HubConnection(HubSettings settings)
    : settings_(std::move(settings)), curl_(curl_easy_init(), curl_easy_cleanup) {
  require(curl_ != nullptr, "cannot start libcurl");
  require(!origin_of(settings_.endpoint).empty(), "HF_ENDPOINT must be a URL such as https://huggingface.co, not {:?}",
          settings_.endpoint);
}

bool HubConnection::is_hub(const std::string& url) const { return origin_of(url) == origin_of(settings_.endpoint); }

HubReply HubConnection::follow(const std::string& path, uint64_t from, const Sink& sink) {
  std::string url = settings_.endpoint + path;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    HubReply reply = exchange(url, from, sink);
    char* next = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &next);
    if (!reply.problem.empty() || next == nullptr) return reply;
    url = next;
    // The storage that the hub points to knows nothing of commits.
    if (!sink && !reply.commit.empty() && !is_hub(url)) return reply;
  }
  return {.problem = "too many redirects"};
}

HubReply HubConnection::exchange(const std::string& url, uint64_t from, const Sink& sink) {
  CURL* curl = curl_.get();
  curl_easy_reset(curl);  // keeps the open connections
  std::array<char, CURL_ERROR_SIZE> detail{};
  Body body{.curl = curl, .sink = &sink};
  const long timeout = sink ? settings_.download_timeout : settings_.metadata_timeout;
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "isobit");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_NOBODY, sink ? 0L : 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, timeout);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, timeout);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, kReceiveBufferBytes);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Body::receive);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &body);
  if (from > 0) curl_easy_setopt(curl, CURLOPT_RANGE, fmt::format("{}-", from).c_str());
  if (!settings_.ca_bundle.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, settings_.ca_bundle.c_str());
  if (!settings_.token.empty() && is_hub(url)) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, settings_.token.c_str());
  }
  const CURLcode code = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
  if (body.error) std::rethrow_exception(body.error);
  return code == CURLE_OK || body.has_enough ? read_reply(curl) : broken_reply(code, detail.data());
}

std::string escape_segment(std::string_view text) {
  const std::string terminated(text);
  return CurlText(curl_easy_escape(nullptr, terminated.c_str(), 0), curl_free).get();
}

}  // namespace isobit
