"""The HTTP layer, through raw sockets."""

import http.client
import json
import signal
import socket
import subprocess
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest

from completions import SMALL_CACHE, call
from program import TIMEOUT, command, run, serve
from text_model import LONG_CONTEXT, with_tokenizer

SHORT = {"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
ENDLESS = SHORT | {"max_tokens": None}


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return with_tokenizer(tiny_model("qwen2"), tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def address(model):
    with serve(model, *LONG_CONTEXT, "--max-num-seqs", 16) as address:
        yield address


def connect(address):
    parts = urlsplit(address)
    return socket.create_connection((parts.hostname, parts.port), TIMEOUT)


def post(body, *headers, version="1.1"):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST /v1/completions HTTP/{version}", "Host: localhost", f"Content-Length: {len(data)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + data


def receive(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def ids_of(body):
    if not body.startswith(b"data: "):
        return json.loads(body)["choices"][0]["token_ids"]
    *events, done, rest = body.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    return [token for event in events for token in ids_of(event.removeprefix(b"data: "))]


def wait_for(address, **wanted):
    deadline = time.monotonic() + 60
    while not wanted.items() <= (info := call(address, "/server_info")).items():
        assert time.monotonic() < deadline, info
        time.sleep(0.005)


def fetch(address, route, method="GET", **headers):
    return httpx.request(method, address + route, headers=headers, verify=False, trust_env=False)


@pytest.fixture(scope="module")
def expected(address):
    return call(address, "/v1/completions", SHORT)["choices"][0]["token_ids"]


def test_status_routes(address):
    assert address.startswith("http://127.0.0.1:")
    assert call(address, "/health?probe=1") == {"status": "ok"}
    assert run("--version").stdout.split() == ["isobit", call(address, "/version")["version"]]
    assert {"vocab_size": 1003, "has_tokenizer": True, "healthy": True}.items() <= call(address, "/server_info").items()
    assert fetch(address, "/health", "HEAD").status_code == 200
    assert fetch(address, "/nowhere").json()["error"]["code"] == 404
    wrong_method = fetch(address, "/v1/completions")
    assert (wrong_method.status_code, wrong_method.headers["Allow"]) == (405, "POST")


def test_model_info(address, model):
    assert call(address, "/model_info") == call(address, "/get_model_info")
    assert call(address, "/model_info")["model_path"] == str(model)


def test_metrics(model):
    parser = pytest.importorskip("prometheus_client.parser")
    name = 'a "b"\\\n東'
    body = SHORT | {"prompt": list(range(200)), "n": 2}
    with serve(model, "--served-model-name", name, *SMALL_CACHE) as address:
        usages = [call(address, "/v1/completions", body)["usage"] for _ in range(2)]
        wait_for(address, running=0, generated_tokens=32)
        families = list(parser.text_string_to_metric_families(fetch(address, "/metrics").text))
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels["model_name"] for sample in samples} == {name}
    values = {it.name.removeprefix("vllm:") + it.labels.get("finished_reason", ""): it.value for it in samples}
    cached = usages[1]["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0
    assert {
        "num_requests_running": 0,
        "num_requests_waiting": 0,
        "kv_cache_usage_perc": 0,
        "gpu_cache_usage_perc": 0,
        "prompt_tokens_total": 400,
        "generation_tokens_total": 32,
        "num_preemptions_total": 0,
        "prefix_cache_queries_total": 400,
        "prefix_cache_hits_total": cached,
        "request_success_totallength": 4,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_count": 28,
        "request_generation_tokens_sum": 32,
    }.items() <= values.items()
    phases = sum(values[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode"))
    assert phases == pytest.approx(values["e2e_request_latency_seconds_sum"])


def test_one_connection_serves_streams_errors_and_whole_answers(address, expected):
    with connect(address) as connection:
        for body in [SHORT, SHORT | {"stream": True}] * 2:
            connection.sendall(post(body))
            assert ids_of(receive(connection)[1]) == expected
            connection.sendall(post(b"{"))
            assert receive(connection)[0] == 400


def test_pipelined_requests_are_answered_in_order(address):
    with connect(address) as connection:
        connection.sendall(post(SHORT) + post(b"{") + post(SHORT, "Connection: close"))
        answers = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [answer[:3] for answer in answers] == [b"200", b"400", b"200"]


def test_expect_continue_and_a_chunked_body(address, expected):
    with connect(address) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\n")
        connection.sendall(b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n")
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        for byte in json.dumps(SHORT).encode():
            connection.sendall(b"1\r\n%c\r\n" % byte)
        connection.sendall(b"0\r\n\r\n")
        assert ids_of(receive(connection)[1]) == expected


def test_a_stream_to_an_http_1_0_proxy_has_no_chunks(address, expected):
    with connect(address) as connection:
        connection.sendall(post(SHORT | {"stream": True}, version="1.0"))
        assert ids_of(connection.makefile("rb").read().partition(b"\r\n\r\n")[2]) == expected


BAD_REQUESTS = {
    "not HTTP": (b"\x16\x03\x01 hello\r\n\r\n", 400, "not valid HTTP"),
    "empty": (post(b""), 400, "not valid JSON"),
    "not UTF-8": (post(b'{"prompt": "\xff"}'), 400, "not valid JSON"),
    "half a character": (post(b'{"prompt": "\\ud83d"}'), 400, "surrogate"),
    "not an object": (post(b"[1]"), 400, "JSON object"),
    "deep": (post(b"[" * 100000), 400, "nested"),
    "long header": (post(SHORT, "Cookie: " + "a" * 40000), 431, "limit"),
    "long body": (post(b" " * (33 << 20)), 413, "32.0 MiB"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_bad_requests_get_a_reason(address, case):
    data, expected_status, cause = BAD_REQUESTS[case]
    with connect(address) as connection:
        connection.sendall(data)
        status, body = receive(connection)
    assert status == expected_status
    assert cause in json.loads(body)["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(address, stream):
    endless = ENDLESS | {"stream": stream}
    with connect(address) as decoding:
        decoding.sendall(post(endless | {"n": 16}))
        wait_for(address, running=16)
        with connect(address) as queued:
            queued.sendall(post(endless))
            wait_for(address, waiting=1)
        wait_for(address, running=16, waiting=0)
    wait_for(address, running=0, waiting=0, cache_usage=0)
    with connect(address) as prefilling:
        prefilling.sendall(post(endless | {"prompt": [5] * 150000}))
        wait_for(address, running=1)
    with connect(address) as hasty:
        hasty.sendall(post(endless))
    wait_for(address, running=0, waiting=0, cache_usage=0)


def test_a_client_that_does_not_read_gets_merged_events_and_delays_nobody(address):
    tokens, choices = 600, 16
    body = SHORT | {"max_tokens": tokens, "n": choices, "logprobs": 20, "stream": True}
    with connect(address) as slow:
        slow.sendall(post(body))
        slow.recv(1, socket.MSG_PEEK)
        wait_for(address, running=0, waiting=0)
        events = receive(slow)[1]
    assert len(ids_of(events)) == tokens * choices
    assert events.count(b"\n\n") < tokens * choices


def test_many_streams_at_once(address, expected):
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(address)) for _ in range(300)]
        for connection in connections:
            connection.sendall(post(SHORT | {"stream": True}))
        assert all(ids_of(receive(connection)[1]) == expected for connection in connections)


def test_an_engine_error_reaches_the_client(tiny_model, tmp_path):
    with_tokenizer(tiny_model("qwen3"), tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\xff\xff")  # a NaN in the last norm
    with serve(tmp_path, *SMALL_CACHE) as address, connect(address) as connection:
        connection.sendall(post(SHORT | {"n": 2}))
        status, body = receive(connection)
        assert (status, json.loads(body)["error"]["type"]) == (500, "server_error")
        connection.sendall(post(SHORT | {"n": 2, "stream": True}))
        assert receive(connection) == (200, b"data: %s\n\ndata: [DONE]\n\n" % body)

        for route, request, last_event in [
            ("/v1/responses", {"input": "a"}, "event: response.failed\n"),
            ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 5}, "event: error\n"),
            ("/generate", {"text": "a"}, 'data: {"error"'),
        ]:
            stream = httpx.post(address + route, json=request | {"stream": True}, verify=False, trust_env=False).text
            assert json.loads(body)["error"]["message"] in stream.partition(last_event)[2]


def test_only_the_servers_own_pages_may_call_it(address):
    assert fetch(address, "/v1/models", Origin=address).status_code == 200
    for origin in ("https://example.com", "null", "http://127.0.0.1:1"):
        assert fetch(address, "/v1/completions", "POST", Origin=origin).status_code == 403
    assert fetch(address, "/v1/models", Origin="http://example.com", Host="example.com").status_code == 403


def test_api_key_allowed_origins_and_a_quiet_log(model):
    log = []
    origin = "https://example.com"
    origins = json.dumps(["http://localhost:3000", origin])
    with serve(model, "--api-key", "sesame", "--allowed-origins", origins, *SMALL_CACHE, log=log) as address:
        for wrong in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer sesamesesame"}):
            assert fetch(address, "/server_info", **wrong).status_code == 401
        assert fetch(address, "/health").status_code == 200
        assert fetch(address, "/metrics").status_code == 401
        preflight = fetch(address, "/v1/completions", "OPTIONS", Origin=origin)
        assert (preflight.status_code, preflight.headers["Access-Control-Allow-Origin"]) == (200, origin)
        assert fetch(address, "/health", Origin="https://example.org").status_code == 403
        with connect(address) as connection:
            connection.sendall(post(SHORT | {"prompt": "private"}, "Authorization: bearer sesame"))
            assert receive(connection)[0] == 200
    assert address in log[-1]
    assert len(log) < 8
    assert "sesame" not in "".join(log)


@pytest.mark.parametrize("variable", ["ISOBIT_API_KEY", "VLLM_API_KEY"])
def test_api_key_from_the_environment(model, variable):
    with serve(model, *SMALL_CACHE, env={variable: "sesame"}) as address:
        assert fetch(address, "/v1/models").status_code == 401
        assert fetch(address, "/v1/models", Authorization="Bearer sesame").status_code == 200


def test_a_taken_port_is_reported_before_the_model_is_read(address, tmp_path):
    result = run("serve", tmp_path / "absent", "--port", urlsplit(address).port)
    assert result.returncode == 1
    assert "already in use" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_busy_server_cleanly(model, number):
    with ExitStack() as stack:
        arguments = command("serve", model, "--port", 0, *LONG_CONTEXT)
        process = stack.enter_context(subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        address = next(line for line in process.stderr if "http://" in line).split()[-1]
        for stream in (False, True):
            stack.enter_context(connect(address)).sendall(post(ENDLESS | {"stream": stream}))
        wait_for(address, running=2)
        process.send_signal(number)
        assert (process.wait(TIMEOUT), process.stderr.read()) == (0, "")
