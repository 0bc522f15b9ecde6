"""Reasoning, tool calls and stops in chat completions, through the official client, streamed and not."""

import json

import pytest

from completions import SMALL_CACHE, call
from program import run
from scripted_model import CALLS, SEARCH, SWITCH, TEMPLATES, save_scripted_model, scripts_for, serve_scripts

openai = pytest.importorskip("openai")

TOOLS = [{"type": "function", "function": function} for function in (SEARCH, SWITCH)]
QUESTION = {"role": "user", "content": "Well?"}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module", params=TEMPLATES)
def server(request, tmp_path_factory):
    with serve_scripts(tmp_path_factory.mktemp("scripted"), request.param) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.address}/v1", api_key="unused", max_retries=0)


def gist(choice):
    message = choice.message.to_dict()
    assert message.get("reasoning") == message.get("reasoning_content")
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or []]
    return message.get("reasoning"), message["content"], calls, choice.finish_reason


@pytest.fixture(scope="module")
def reply(server, client):
    """Gives (reasoning, content, calls, finish reason), having checked that a stream adds up to the same."""

    def reply(script, messages=(QUESTION,), **fields):
        request = {"model": "tiny", "messages": messages, "extra_body": server.says(script) | fields}
        whole = gist(client.chat.completions.create(**request).choices[0])
        with client.chat.completions.stream(**request) as stream:
            assert gist(stream.until_done().current_completion_snapshot.choices[0]) == whole
        reasoning, content, calls, reason = whole
        return (
            reasoning,
            content,
            [(name, json.loads(text) if reason != "length" else text) for name, text in calls],
            reason,
        )

    return reply


def test_reasoning_is_kept_apart(reply, server):
    assert reply("answer") == reply("answer", stop="20 letters never met") == ("plan", "Hi", [], "stop")
    assert reply("answer", include_reasoning=False) == (None, "Hi", [], "stop")
    assert (
        reply("plain", **NO_THINKING)
        == reply("plain", reasoning_effort="none")
        == (None, "Just an answer.", [], "stop")
    )
    reasoning, *rest = reply("mention", max_tokens=6)
    assert scripts_for("xml")["mention"].startswith(reasoning)
    assert rest == ["", [], "length"]


def test_calls(reply):
    assert reply("calls", tools=TOOLS) == ("plan", "Let me see.", CALLS, "tool_calls")
    assert reply("calls", tools=TOOLS, parallel_tool_calls=False)[2] == CALLS[:1]
    assert (
        reply("call", tools=TOOLS) == reply("call", tools=TOOLS, **NO_THINKING) == (None, None, CALLS[:1], "tool_calls")
    )
    assert reply("call in thought", tools=TOOLS) == ("plan", None, CALLS[:1], "tool_calls")
    assert reply("mention", tools=TOOLS) == ("I could write <tool_call> here.", "Hello", [], "stop")


def test_calls_are_text_unless_they_were_asked_for(reply, server):
    expected = (None, scripts_for(server.call_format)["call"], [], "stop")
    assert reply("call", **NO_THINKING) == reply("call", tools=TOOLS, tool_choice="none", **NO_THINKING) == expected


def test_a_call_that_is_cut_off_ends_with_length(reply, server):
    _, _, calls, reason = reply("call", tools=TOOLS, max_tokens=len(server.chains["call"]) * 3 // 4, **NO_THINKING)
    assert ([name for name, _ in calls], reason) == (["search"], "length")


def test_each_calls_id_and_name_are_sent_once(server, client):
    fields = server.says("calls") | {"n": 2}
    chunks = client.chat.completions.create(
        model="tiny", messages=[QUESTION], tools=TOOLS, stream=True, extra_body=fields
    )
    deltas = [
        (choice.index, call) for chunk in chunks for choice in chunk.choices for call in choice.delta.tool_calls or []
    ]
    openings = [(index, call) for index, call in deltas if call.id or call.function.name]
    assert sorted((index, call.index) for index, call in openings) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert len({call.id for _, call in openings}) == 4


def test_a_reply_goes_back_into_the_prompt(server, client):
    request = {"model": "tiny", "tools": TOOLS, "extra_body": server.says("calls") | {"return_token_ids": True}}
    message = client.chat.completions.create(messages=[QUESTION], **request).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "found"} for call in message.tool_calls]
    ids = client.chat.completions.create(messages=[QUESTION, message, *results], **request).prompt_token_ids
    prompt = call(server.address, "/detokenize", {"tokens": ids})["prompt"]
    last_call = {"json": '"arguments": {"q": "90210"}}', "xml": "<parameter=q>90210</parameter></function>"}
    assert prompt.startswith(f"[tool]{json.dumps(TOOLS[0])}")
    assert "[assistant]<think>plan</think>Let me see.<tool_call>" in prompt
    assert f"{last_call[server.call_format]}</tool_call>[tool]found[tool]found[assistant]" in prompt


def test_a_final_message_is_continued_where_it_stands(reply):
    def continued(text):
        return reply("mention", [QUESTION, {"role": "assistant", "content": text}], continue_final_message=True)[:2]

    assert continued("<think>Now, ") == ("I could write <tool_call> here.", "Hello")
    assert continued("Now, ")[0] is None


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "switch"}}])
def test_tool_choice_forces_a_call(reply, choice):
    tools = TOOLS[1:] if choice == "required" else TOOLS
    for script, fields, thought in (("plain", NO_THINKING, None), ("answer", {}, "plan")):
        reasoning, content, calls, reason = reply(script, tools=tools, tool_choice=choice, max_tokens=1000, **fields)
        assert (reasoning, content, reason) == (thought, None, "tool_calls")
        assert all(call in (("switch", {"on": True}), ("switch", {"on": False})) for call in calls)


def test_a_response_format_leaves_room_for_calls(reply):
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SWITCH["parameters"]}}}
    assert reply("call", tools=TOOLS, **fields, **NO_THINKING) == (None, None, CALLS[:1], "tool_calls")
    reasoning, content, *_ = reply("answer", **fields)
    assert (reasoning, list(json.loads(content))) == ("plan", ["on"])


def test_stop_strings_and_broken_characters(reply):
    def text(script, **fields):
        return reply(script, **fields, **NO_THINKING)[1::2]

    assert text("halt", stop="HALT") == ("go ", "stop")
    assert text("halt", stop="HALT", max_tokens=2) == ("go HA", "length")
    assert text("emoji") == ("a🙂b", "stop")
    assert text("emoji", max_tokens=1) == ("a\ufffd", "length")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "not among the tools"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice must be"),
        ({"tools": [{"type": "web_search"}]}, "only function tools"),
        ({"tools": [{"type": "function", "function": {}}]}, r"tools\[0\].function.name is required"),
        ({"tools": [{"function": {"name": "f", "parameters": []}}]}, "parameters must be a JSON object"),
    ],
)
def test_bad_tools_are_named(reply, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        reply("plain", **fields)


def test_the_terminal_keeps_reasoning_off_stdout(tmp_path):
    save_scripted_model(tmp_path, "xml")
    result = run("chat", tmp_path, "--max-tokens", 1, "--seed", 1, *SMALL_CACHE, stdin="Well?\n")
    assert (result.returncode, result.stdout) == (0, "\n")
    assert "\nthinking: " in result.stderr
