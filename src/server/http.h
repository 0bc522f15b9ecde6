// HTTP/1.1 for thousands of streams: one thread does all I/O, and a few workers do whatever may take long. It knows no
// API. TLS and HTTP/2 are left to a proxy. Beast is slow to compile, so only http.cpp sees it.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace isobit {

constexpr size_t kMaxBodyBytes = 32 << 20;

using Headers = std::map<std::string, std::string, std::less<>>;

struct HttpRequest {
  std::string method;
  std::string path;  // without the query
  Headers headers;   // names in lower case
  std::string body;
  bool needs_key = true;  // as its route says

  // Empty if absent.
  std::string_view header(std::string_view name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? std::string_view() : found->second;
  }
};

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string_view content_type = "application/json";
  Headers headers;
};

// Ends a request with a status of its own. Any other Error gives 400.
class HttpError : public Error {
 public:
  HttpError(int status, const std::string& message) : Error(message), status_(status) {}
  int status() const { return status_; }

 private:
  int status_;
};

// Slow workers take what may block for seconds, so that it delays no ordinary request.
enum class Thread : uint8_t { kIo, kWorker, kSlowWorker };

// One request and its answer, which is either one `respond` or a series of `stream` calls. Every method may be called
// from any thread, and output for a client that has left is dropped.
class Exchange {
 public:
  using Task = std::function<void()>;
  virtual ~Exchange() = default;

  // When the whole request had been read.
  virtual std::chrono::steady_clock::time_point arrival() const = 0;
  virtual void respond(HttpResponse response) = 0;
  // Sends server-sent events. Call again only once `sent` has run; an empty `sent` ends the stream.
  virtual void stream(std::string events, Task sent) = 0;
  // Runs `task` if the client leaves, or has left, before the answer is complete.
  virtual void on_leave(Task task) = 0;
  // If the task throws, the client gets an error in the route's shape, or a cut stream.
  virtual void run_on(Thread thread, Task task) = 0;
};

// Words an error as a protocol's clients expect it.
using ErrorShape = std::string (*)(int status, std::string_view message);

struct Route {
  std::string_view method;
  std::string_view path;
  Thread thread;
  std::function<void(const HttpRequest&, const std::shared_ptr<Exchange>&)> handle;
  ErrorShape error_shape = nullptr;  // the service's, if null
  bool needs_key = true;
};

struct Service {
  std::vector<Route> routes;
  ErrorShape error_shape = nullptr;
  // Sees each request before its body is read. It may add headers to the answer, give the answer itself, or throw.
  std::function<std::optional<HttpResponse>(const HttpRequest&, Headers&)> screen;
};

class HttpServer {
 public:
  // Takes the port, or any free one for 0. Clients wait until `run`.
  HttpServer(const std::string& host, int port);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  std::string url() const;
  bool is_loopback() const;

  // Calls `ready`, then serves until SIGINT or SIGTERM. No handler or task runs after it returns.
  void run(Service service, const std::function<void()>& ready);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace isobit
