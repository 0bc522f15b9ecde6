#include "server/http.h"

#include <sys/resource.h>

#include <algorithm>
#include <boost/asio/dispatch.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <cctype>
#include <chrono>
#include <csignal>
#include <thread>
#include <utility>

#include "base/sizes.h"

namespace isobit {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using namespace std::chrono_literals;

// The concrete executor spares each operation the cost of type erasure.
using Executor = asio::io_context::executor_type;
using Socket = tcp::socket::rebind_executor<Executor>::other;
using Timer = asio::steady_timer::rebind_executor<Executor>::other;
using Task = Exchange::Task;

constexpr size_t kMaxHeaderBytes = 32 << 10;
constexpr size_t kReadBytes = 64 << 10;
// For a request's head, for its body, and for a client to take more of an answer. It outlasts the idle time of common
// connection pools, so that they never reuse a connection as it closes.
constexpr auto kPatience = 120s;
constexpr auto kLinger = 5s;

struct Context {
  asio::io_context io{1};
  unsigned pool_size = std::clamp(std::thread::hardware_concurrency(), 4U, 16U);
  asio::thread_pool workers{pool_size};
  asio::thread_pool slow_workers{pool_size};
  Service service;
};

// Reads requests and writes answers in turn. Used on the I/O thread alone.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Context& context, Socket socket)
      : context_(context), socket_(std::move(socket)), timer_(socket_.get_executor()) {}

  void start() {
    error_code failure;
    if (socket_.set_option(tcp::no_delay(true), failure) || socket_.non_blocking(true, failure)) return;
    read_head();
  }

  bool is_answering(int64_t turn) const { return turn == turn_ && socket_.is_open(); }

  void respond(const HttpResponse& response) {
    state_.headers.insert(response.headers.begin(), response.headers.end());
    std::string message = head(response.status, response.content_type, "Content-Length", response.body.size());
    if (!state_.head_only) message += response.body;
    write_last(std::move(message));
  }

  void stream(std::string_view events, Task sent) {
    std::string message;
    if (!std::exchange(state_.streaming, true)) {
      state_.keep_alive &= state_.knows_chunks;
      state_.headers.insert({{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}});
      message = state_.knows_chunks ? head(200, "text/event-stream", "Transfer-Encoding", "chunked")
                                    : head(200, "text/event-stream", "Pragma", "no-cache");
    }
    if (state_.knows_chunks) {
      if (!events.empty()) fmt::format_to(std::back_inserter(message), "{:x}\r\n{}\r\n", events.size(), events);
      if (!sent) message += "0\r\n\r\n";
    } else {
      message += events;
    }
    sent ? write(std::move(message), std::move(sent)) : write_last(std::move(message));
  }

  void refuse(const std::exception_ptr& failure) {
    try {
      std::rethrow_exception(failure);
    } catch (const HttpError& error) {
      refuse(error.status(), error.what());
    } catch (const Error& error) {
      refuse(400, error.what());
    } catch (const std::exception& error) {
      refuse(500, error.what());
    }
  }

  void on_leave(int64_t turn, Task task) {
    if (turn != turn_) return;
    if (socket_.is_open()) {
      state_.on_leave = std::move(task);
    } else {
      task();
    }
  }

 private:
  // What lasts for one request.
  struct State {
    const Route* route = nullptr;
    Headers headers;
    Task on_leave;
    bool keep_alive = false;  // until the whole request is read
    bool knows_chunks = false;
    bool head_only = false;
    bool streaming = false;
  };

  void read_head() {
    state_ = {};
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(kMaxBodyBytes);
    close_after(kPatience);
    http::async_read_header(socket_, buffer_, *parser_, [self = shared_from_this()](error_code failure, size_t) {
      failure ? self->refuse_unreadable(failure) : self->admit();
    });
  }

  void admit() {
    const auto& message = parser_->get();
    const std::string_view target = message.target();
    request_ = {.method = message.method_string(), .path = std::string(target.substr(0, target.find('?')))};
    for (const auto& field : message) {
      std::string name = field.name_string();
      for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
      request_.headers.emplace(std::move(name), field.value());
    }
    state_.keep_alive = parser_->is_done() && message.keep_alive();
    state_.knows_chunks = message.version() >= 11;
    state_.head_only = request_.method == "HEAD";
    if (state_.head_only) request_.method = "GET";
    try {
      const auto route = std::ranges::find_if(context_.service.routes, [&](const Route& candidate) {
        return candidate.path == request_.path && candidate.method == request_.method;
      });
      if (route != context_.service.routes.end()) state_.route = &*route;
      request_.needs_key = !state_.route || state_.route->needs_key;
      if (const auto response = context_.service.screen(request_, state_.headers)) return respond(*response);
    } catch (const std::exception&) {
      return refuse(std::current_exception());
    }
    if (!state_.route) return refuse_unrouted();
    if (!state_.knows_chunks || !boost::beast::iequals(message[http::field::expect], "100-continue")) {
      return read_body();
    }
    write("HTTP/1.1 100 Continue\r\n\r\n", [this] { read_body(); });
  }

  void read_body() {
    // Beast reads no more at a time than the buffer has room for.
    buffer_.reserve(std::min<size_t>(parser_->content_length().value_or(parser_->chunked() * kReadBytes), kReadBytes));
    close_after(kPatience);
    http::async_read(socket_, buffer_, *parser_, [self = shared_from_this()](error_code failure, size_t) {
      failure ? self->refuse_unreadable(failure) : self->handle();
    });
  }

  void handle();

  void refuse_unreadable(error_code failure) {
    if (failure == http::error::body_limit) {
      return refuse(413, fmt::format("the request's body is over the limit of {}", format_bytes(kMaxBodyBytes)));
    }
    if (failure == http::error::header_limit) {
      return refuse(431, fmt::format("the request's headers are over the limit of {} bytes", kMaxHeaderBytes));
    }
    const bool malformed = failure.category() == make_error_code(http::error::bad_method).category() &&
                           failure != http::error::end_of_stream && failure != http::error::partial_message;
    malformed ? refuse(400, fmt::format("the request is not valid HTTP: {}", failure.message())) : close();
  }

  void refuse_unrouted() {
    const auto other = std::ranges::find(context_.service.routes, request_.path, &Route::path);
    if (other == context_.service.routes.end()) return refuse(404, fmt::format("there is no route {}", request_.path));
    state_.headers["Allow"] = other->method;
    refuse(405, fmt::format("{} takes {}, not {}", other->path, other->method, request_.method));
  }

  void refuse(int status, std::string_view message) {
    if (state_.streaming) return close();
    const bool has_own = state_.route && state_.route->error_shape;
    respond({status, (has_own ? state_.route->error_shape : context_.service.error_shape)(status, message)});
  }

  // Nothing is read or, perhaps, written while a request runs, so only this notices that its client has left.
  void watch() {
    socket_.async_wait(Socket::wait_read, [self = shared_from_this(), turn = turn_](error_code failure) {
      if (!self->is_answering(turn)) return;
      char next = 0;
      if (!failure) self->socket_.receive(asio::buffer(&next, 1), Socket::message_peek, failure);
      if (failure == asio::error::would_block) return self->watch();
      if (failure) self->close();
    });
  }

  std::string head(int status, std::string_view content_type, std::string_view name, const auto& value) const {
    std::string text = fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\n{}: {}\r\nConnection: {}\r\n", status,
                                   std::string_view(http::obsolete_reason(http::int_to_status(status))), content_type,
                                   name, value, state_.keep_alive ? "keep-alive" : "close");
    for (const auto& [key, entry] : state_.headers) text += fmt::format("{}: {}\r\n", key, entry);
    return text + "\r\n";
  }

  // Nearly every write fits in the socket's buffer, and then needs neither a timer nor a trip through the event loop.
  void write(std::string message, Task sent, size_t offset = 0) {
    error_code failure;
    offset += socket_.write_some(asio::buffer(message) + offset, failure);
    if (failure && failure != asio::error::would_block) return close();
    if (offset == message.size()) return sent();
    close_after(kPatience);
    socket_.async_wait(Socket::wait_write, [self = shared_from_this(), message = std::move(message),
                                            sent = std::move(sent), offset](error_code cancelled) mutable {
      if (cancelled) return self->close();
      self->never_close();
      self->write(std::move(message), std::move(sent), offset);
    });
  }

  void write_last(std::string message) {
    ++turn_;
    state_.on_leave = nullptr;
    write(std::move(message), [this] {
      error_code failure;
      if (socket_.cancel(failure)) return close();
      if (state_.keep_alive) return read_head();
      if (socket_.shutdown(Socket::shutdown_send, failure)) return close();
      close_after(kLinger);
      drain();
    });
  }

  // Closing with input unread would reset the connection, and the client might never see why it was refused.
  void drain() {
    socket_.async_read_some(buffer_.prepare(kReadBytes), [self = shared_from_this()](error_code failure, size_t) {
      failure ? self->close() : self->drain();
    });
  }

  void close_after(std::chrono::seconds limit) {
    timer_.expires_after(limit);
    timer_.async_wait([weak = weak_from_this()](error_code cancelled) {
      const auto self = weak.lock();
      if (!cancelled && self && self->timer_.expiry() <= Timer::clock_type::now()) self->close();
    });
  }

  void never_close() { timer_.expires_at(Timer::time_point::max()); }

  void close() {
    socket_ = Socket(socket_.get_executor());
    if (const Task task = std::exchange(state_.on_leave, nullptr)) task();
  }

  Context& context_;
  Socket socket_;
  Timer timer_;
  boost::beast::flat_buffer buffer_;
  std::optional<http::request_parser<http::string_body>> parser_;
  HttpRequest request_;
  State state_;
  int64_t turn_ = 0;  // counts answers, so that a late call for one request cannot touch the next
};

// Carries calls from any thread to the connection.
class Turn final : public Exchange, public std::enable_shared_from_this<Turn> {
 public:
  Turn(Context& context, std::shared_ptr<Connection> connection, int64_t turn)
      : context_(context), connection_(std::move(connection)), turn_(turn) {}

  std::chrono::steady_clock::time_point arrival() const override { return arrival_; }

  void respond(HttpResponse response) override {
    answer([response = std::move(response)](Connection& connection) { connection.respond(response); });
  }

  void stream(std::string events, Task sent) override {
    answer([events = std::move(events), sent = std::move(sent)](Connection& connection) mutable {
      connection.stream(events, std::move(sent));
    });
  }

  void on_leave(Task task) override {
    asio::dispatch(context_.io, [connection = connection_, turn = turn_, task = std::move(task)]() mutable {
      connection->on_leave(turn, std::move(task));
    });
  }

  void run_on(Thread thread, Task task) override {
    auto guarded = [self = shared_from_this(), task = std::move(task)] {
      try {
        task();
      } catch (const std::exception&) {
        self->answer([failure = std::current_exception()](Connection& connection) { connection.refuse(failure); });
      }
    };
    thread == Thread::kIo
        ? asio::post(context_.io, std::move(guarded))
        : asio::post(thread == Thread::kWorker ? context_.workers : context_.slow_workers, std::move(guarded));
  }

 private:
  void answer(auto action) {
    asio::dispatch(context_.io, [connection = connection_, turn = turn_, action = std::move(action)]() mutable {
      if (connection->is_answering(turn)) action(*connection);
    });
  }

  Context& context_;
  std::shared_ptr<Connection> connection_;
  int64_t turn_;
  std::chrono::steady_clock::time_point arrival_ = std::chrono::steady_clock::now();
};

void Connection::handle() {
  never_close();
  watch();
  state_.keep_alive = parser_->get().keep_alive();
  request_.body = std::move(parser_->get().body());
  const std::shared_ptr<Exchange> exchange = std::make_shared<Turn>(context_, shared_from_this(), turn_);
  exchange->run_on(state_.route->thread, [route = state_.route, request = std::move(request_), exchange] {
    route->handle(request, exchange);
  });
}

// The usual soft limit of 1,024 files would cap the streams.
void raise_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

struct HttpServer::Parts {
  Context context;
  tcp::acceptor::rebind_executor<Executor>::other acceptor{context.io};
  Timer retry{context.io};

  void accept() {
    acceptor.async_accept([this](error_code failure, Socket socket) {
      if (failure) {  // most likely out of files, until some client leaves
        retry.expires_after(100ms);
        retry.async_wait([this](error_code) { accept(); });
        return;
      }
      std::make_shared<Connection>(context, std::move(socket))->start();
      accept();
    });
  }
};

HttpServer::HttpServer(const std::string& host, int port) : parts_(std::make_unique<Parts>()) {
  raise_file_limit();
  try {
    tcp::resolver resolver(parts_->context.io);
    const auto found = resolver.resolve(host, std::to_string(port), tcp::resolver::numeric_service);
    // A name such as localhost may stand for both kinds of address, and more clients try IPv4.
    const auto v4 = std::find_if(found.begin(), found.end(), [](auto& it) { return it.endpoint().address().is_v4(); });
    parts_->acceptor = {parts_->context.io, (v4 == found.end() ? found.begin() : v4)->endpoint()};
  } catch (const boost::system::system_error& error) {
    fail("cannot listen on {} port {}: {}; choose another --host or --port", host, port, error.code().message());
  }
}

HttpServer::~HttpServer() = default;

std::string HttpServer::url() const {
  const tcp::endpoint endpoint = parts_->acceptor.local_endpoint();
  const std::string host = endpoint.address().to_string();
  return fmt::format("http://{}:{}", endpoint.address().is_v6() ? fmt::format("[{}]", host) : host, endpoint.port());
}

bool HttpServer::is_loopback() const { return parts_->acceptor.local_endpoint().address().is_loopback(); }

void HttpServer::run(Service service, const std::function<void()>& ready) {
  Context& context = parts_->context;
  context.service = std::move(service);
  asio::signal_set signals(context.io, SIGINT, SIGTERM);
  signals.async_wait([&context](error_code, int) { context.io.stop(); });
  parts_->accept();
  ready();
  context.io.run();
  signals.clear();  // a second signal ends the process at once
  context.workers.stop();
  context.slow_workers.stop();
  context.workers.join();
  context.slow_workers.join();
}

}  // namespace isobit
