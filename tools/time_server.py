"""Times each route of a server on this machine: time_server.py PORT. Raw sockets keep the client's own cost small."""

import json
import select
import socket
import statistics
import sys
import time
from typing import Any

CONNECTIONS = 1000
TOKENS = 200
MESSAGES = [{"role": "user", "content": "Hello"}]


def bodies(tokens: int) -> dict[str, dict[str, Any]]:
    shared = {"stream": True, "ignore_eos": True}
    return {
        "/v1/completions": shared | {"prompt": "Hello", "max_tokens": tokens},
        "/v1/chat/completions": shared | {"messages": MESSAGES, "max_tokens": tokens},
        "/v1/responses": shared | {"input": "Hello", "max_output_tokens": tokens},
        "/v1/messages": shared | {"messages": MESSAGES, "max_tokens": tokens},
        "/generate": {"stream": True, "text": "Hello", "sampling_params": shared | {"max_new_tokens": tokens}},
    }


def post(route: str, tokens: int) -> bytes:
    body = json.dumps(bodies(tokens)[route])
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def stream_all(connections: list[socket.socket], request: bytes) -> float:
    """Returns the seconds until the last stream has ended."""
    by_number = {connection.fileno(): connection for connection in connections}
    tails = dict.fromkeys(by_number, b"")
    with select.epoll() as poll:
        for number in by_number:
            poll.register(number, select.EPOLLIN)
        start = time.perf_counter()
        for connection in connections:
            connection.sendall(request)
        while tails:
            for number, _ in poll.poll():
                data = by_number[number].recv(1 << 16)
                if not data or (not tails[number] and not data.startswith(b"HTTP/1.1 200")):
                    sys.exit(f"the server answered {data!r}")
                tails[number] = (tails[number] + data[-7:])[-7:]
                if tails[number] == b"\r\n0\r\n\r\n":
                    del tails[number]
        return time.perf_counter() - start


def main(port: int) -> None:
    connections = [socket.create_connection(("127.0.0.1", port)) for _ in range(CONNECTIONS)]
    for route in bodies(1):
        first = statistics.median(stream_all(connections[:1], post(route, 1)) for _ in range(300))
        whole = statistics.median(stream_all(connections, post(route, TOKENS)) for _ in range(3))
        print(f"{route:22}{CONNECTIONS * TOKENS / whole:9,.0f} tokens/s{first * 1000:7.2f} ms", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
