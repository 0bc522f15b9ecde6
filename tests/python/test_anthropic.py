"""Anthropic's Messages API, through the official client."""

import json

import pytest

from completions import call
from scripted_model import CALLS, SEARCH, SWITCH, TEMPLATES, serve_scripts

anthropic = pytest.importorskip("anthropic")

TOOLS = [{"input_schema" if key == "parameters" else key: it[key] for key in it} for it in (SEARCH, SWITCH)]
QUESTION = {"role": "user", "content": "Well?"}
NO_THINKING = {"thinking": {"type": "disabled"}}


@pytest.fixture(scope="module", params=TEMPLATES)
def server(request, tmp_path_factory):
    with serve_scripts(tmp_path_factory.mktemp("scripted"), request.param) as server:
        yield server


def client_of(server, key="unused"):
    return anthropic.Anthropic(base_url=server.address, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def gist(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, prompt_tokens(message), message.usage.output_tokens


@pytest.fixture(scope="module")
def create(server, client):
    """Gives the message, having checked that a stream adds up to the same."""

    def create(script, **fields):
        request = {
            "model": "tiny",
            "messages": [QUESTION],
            "max_tokens": 1000,
            "extra_body": server.says(script),
        } | fields
        whole = client.messages.create(**request)
        with client.messages.stream(**request) as stream:
            assert gist(stream.get_final_message()) == gist(whole)
        return whole

    return create


def test_thinking_text_and_calls_are_blocks(create):
    message = create("calls", tools=TOOLS)
    thought, text, *calls = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("plan", "Let me see.", "tool_use")
    assert [(call.name, call.input) for call in calls] == CALLS
    assert calls[0].id != calls[1].id


def test_the_order_of_events(client, server):
    request = {"model": "tiny", "messages": [QUESTION], "max_tokens": 100, "extra_body": server.says("answer")}
    events = [(event.type, getattr(event, "index", None)) for event in client.messages.create(stream=True, **request)]
    blocks = [(f"content_block_{stage}", index) for index in (0, 1) for stage in ("start", "delta", "stop")]
    expected = [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert list(dict.fromkeys(events)) == expected


def test_stop_reasons(create):
    def ending(**fields):
        message = create("halt", **NO_THINKING, **fields)
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert ending() == ("go HALT on", "end_turn", None)
    assert ending(stop_sequences=["HALT"]) == ("go ", "stop_sequence", "HALT")
    assert ending(max_tokens=2) == ("go HA", "max_tokens", None)
    filler = {"role": "user", "content": "a" * (2046 - len("[user][assistant]<think></think>"))}
    assert ending(messages=[filler]) == ("go HA", "model_context_window_exceeded", None)


def test_input_that_is_cut_off_is_still_an_object(create, server):
    message = create("call", tools=TOOLS, max_tokens=len(server.chains["call"]) * 2 // 3, **NO_THINKING)
    assert (message.stop_reason, list(message.content[0].input)) == ("max_tokens", ["INVALID_JSON"])


def test_blocks_go_back_in_as_a_chat_would(create, client, server):
    content = create("calls", tools=TOOLS).content
    found = [{"type": "text", "text": "found"}]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": found} for call in content[2:]]
    fields = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [QUESTION, {"role": "assistant", "content": content}, {"role": "user", "content": results + found}],
        "tools": TOOLS,
    }
    calls = [{"function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in CALLS]
    messages = [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "content": "Let me see.", "reasoning_content": "plan", "tool_calls": calls},
        *[{"role": "tool", "content": "found"}] * 2,
        {"role": "user", "content": "found"},
    ]
    expected = call(server.address, "/tokenize", {"messages": messages, "tools": [SEARCH, SWITCH]})["count"]
    assert client.messages.count_tokens(model="tiny", **fields).input_tokens == expected
    assert prompt_tokens(create("answer", **fields)) == expected


def test_a_final_assistant_message_is_continued(create):
    message = create("plain", messages=[QUESTION, {"role": "assistant", "content": "So:"}])
    assert (message.content[0].text, prompt_tokens(message)) == ("Just an answer.", len("[user]Well?[assistant]So:"))


def test_forced_calls_and_schemas(create):
    for choice in ({"type": "tool", "name": "switch"}, {"type": "any", "disable_parallel_tool_use": True}):
        _, forced = create("answer", tools=TOOLS[1:], tool_choice=choice).content
        assert (forced.name, list(forced.input)) == ("switch", ["on"])
    _, text = create(
        "answer", output_config={"format": {"type": "json_schema", "schema": SWITCH["parameters"]}}
    ).content
    assert list(json.loads(text.text)) == ["on"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [], "system": "a"}, "at least one message"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "only text parts"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "input_schema"),
        ({"max_tokens": -1}, "max_tokens"),
    ],
)
def test_errors_have_anthropics_shape(create, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as caught:
        create("plain", **fields)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_the_api_key(tmp_path):
    with serve_scripts(tmp_path, "json", "--api-key", "sesame") as server:
        assert client_of(server, "sesame").messages.count_tokens(model="tiny", messages=[QUESTION]).input_tokens > 0
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            client_of(server, "wrong").messages.count_tokens(model="tiny", messages=[QUESTION])
