// Requests to the hub, on libcurl. Redirects are followed here and not by the library, because the hub puts a file's
// metadata on the redirect itself.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/hub/settings.h"

namespace isobit {

// The headers are as the server sent them, and so untrusted.
struct HubReply {
  int status = 0;         // 0 if the exchange broke off
  std::string problem;    // in words; empty on success
  bool may_pass = false;  // whether trying again could help
  std::string error_code;
  std::string commit;
  std::string etag;
  std::optional<uint64_t> size;
};

class HubConnection {
 public:
  // Takes the bytes that belong at an offset of the file. A server that ignores ranges starts again from 0.
  using Sink = std::function<void(uint64_t offset, std::string_view bytes)>;

  // A sink throws this to end a download with success.
  struct Enough : std::exception {};

  explicit HubConnection(HubSettings settings);

  // Paths follow the endpoint, and are already escaped. The token goes to the endpoint's origin alone.
  HubReply head(const std::string& path) { return follow(path, 0, nullptr); }
  HubReply get(const std::string& path, uint64_t from, const Sink& sink) { return follow(path, from, sink); }

 private:
  HubReply follow(const std::string& path, uint64_t from, const Sink& sink);
  HubReply exchange(const std::string& url, uint64_t from, const Sink& sink);
  bool is_hub(const std::string& url) const;

  HubSettings settings_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

// Percent-encodes one segment of a path.
std::string escape_segment(std::string_view text);

}  // namespace isobit
