"""OpenAI's Responses API, through the official client."""

import json
import re

import pytest

from completions import call
from scripted_model import CALLS, SEARCH, SWITCH, TEMPLATES, serve_scripts

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

TOOLS = [{"type": "function", **function} for function in (SEARCH, SWITCH)]


@pytest.fixture(scope="module", params=TEMPLATES)
def server(request, tmp_path_factory):
    with serve_scripts(tmp_path_factory.mktemp("scripted"), request.param, "--no-enable-prefix-caching") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    url = f"{server.address}/v1"
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, _strict_response_validation=True)


def anonymous(response):
    return re.sub(r'_[0-9a-f]{16}"|"created_at": [\d.]+', "", response.to_json())


def check_events(events):
    final = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    assert (events[0].response.id, events[-1].type) == (final.id, f"response.{final.status}")
    for index, item in enumerate(final.output):
        added, *inner, done = (event for event in events[2:-1] if event.output_index == index)
        assert (added.type, added.item.id, done.item) == ("response.output_item.added", item.id, item)
        assert {event.item_id for event in inner} == {item.id}
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in inner if event.type.endswith(".delta")) == text
    return final


@pytest.fixture(scope="module")
def respond(server, client):
    """Gives the response, having checked that a stream adds up to the same."""

    def respond(script, **fields):
        request = {"model": "tiny", "input": "Well?", "extra_body": server.says(script)} | fields
        whole = client.responses.create(**request)
        assert anonymous(check_events(list(client.responses.create(stream=True, **request)))) == anonymous(whole)
        return whole

    return respond


def test_reasoning_text_and_calls_are_items(respond, server):
    response = respond("calls", tools=TOOLS, temperature=0.6)
    thought, _, *calls = response.output
    assert (thought.type, thought.content[0].text, response.output_text) == ("reasoning", "plan", "Let me see.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert (response.status, response.temperature) == ("completed", 0.6)
    assert response.usage.output_tokens == len(server.chains["calls"]) + 1
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < len(server.chains["calls"]) / 2


def test_the_limit_leaves_it_incomplete(respond):
    response = respond("halt", max_output_tokens=2, reasoning={"effort": "none"})
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output_text, response.output[0].status) == ("go HA", "incomplete")


def test_items_go_back_in_as_one_turn(respond, server):
    output = respond("calls", tools=TOOLS).output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "found"} for call in output[2:]]
    question = {"role": "user", "content": [{"type": "input_text", "text": "Well?"}]}
    response = respond("answer", tools=TOOLS, instructions="Be brief.", input=[question, *output, *results])
    calls = [{"function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in CALLS]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "Let me see.", "reasoning": "plan", "tool_calls": calls},
        *[{"role": "tool", "content": "found"}] * 2,
    ]
    expected = call(server.address, "/tokenize", {"messages": messages, "tools": TOOLS})["count"]
    assert response.usage.input_tokens == expected


def test_the_clients_helper_parses_a_schema(client, server):
    class Switch(pydantic.BaseModel):
        on: bool

    with client.responses.stream(
        model="tiny", input="?", text_format=Switch, extra_body=server.says("answer")
    ) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Switch)


def test_a_named_tool_is_called(respond):
    response = respond("answer", tools=TOOLS, tool_choice={"type": "function", "name": "switch"})
    assert [item.type for item in response.output] == ["reasoning", "function_call"]
    assert response.output[1].name == "switch"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "keeps none"),
        ({"background": True}, "background is not implemented"),
        ({"input": []}, "at least one message"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, r"input\[0\].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text parts"),
        ({"extra_body": {"n": 2}}, "one choice"),
    ],
)
def test_refusals(respond, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        respond("plain", **fields)
