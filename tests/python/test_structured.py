"""Structured output, judged by jsonschema and re. A random model takes every path that the masks leave open."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from completions import SMALL_CACHE
from program import DEVICES, REAL_MODEL, TIMEOUT, serve
from scripted_model import TEMPLATES
from text_model import tokenizer_of, with_tokenizer


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SHORT = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -3, "maximum": 120}
PERSON = object_of(name={"type": "string", "maxLength": 30}, age=SMALL, job={"enum": ["poet", "pilot"]})
TREE = object_of(leaf=SMALL, next={"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]})
SCHEMAS = {
    "person": PERSON,
    "free string": object_of(**{'東 "k"': {"type": "string"}}),
    "lengths": {
        "type": "array",
        "items": {"type": "string", "minLength": 2, "maxLength": 5},
        "minItems": 2,
        "maxItems": 3,
    },
    "numbers": object_of(a={"type": "number", "exclusiveMinimum": 0, "maximum": 2.5}, b=SMALL | {"multipleOf": 7}),
    "patterns": object_of(
        a={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
        b={"type": "string", "pattern": "^.{2,4}$"},
        c={"type": "string", "pattern": "^é.{3}$"},
        d={"type": "string", "format": "uuid"},
    ),
    "recursive": {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
    "optional": {"type": "object", "properties": dict.fromkeys("abc", SMALL), "required": ["b"]},
    "tuple": {"type": "array", "prefixItems": [{"type": ["boolean", "null"]}, {"const": {"a": [1]}}], "items": False},
    "map": {"type": "object", "additionalProperties": SMALL, "maxProperties": 2},
}
PATTERNS = [r"\d{3}-\d{4}", r"(yes|no)(, [a-zé]{1,3})?", r"[^a-z]{3}.東🙂", r"\w{2}[ \t]\S\."]
CHOICES = 12


def validate(text, schema):
    value = json.loads(text)
    jsonschema = pytest.importorskip("jsonschema")
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


class Chat:
    def __init__(self, address, folder=None):
        self.url = f"{address}/v1/chat/completions"
        self.folder = folder

    def post(self, prompt="Hello", **fields):
        defaults = {"messages": [{"role": "user", "content": prompt}], "seed": 1, "temperature": 1, "max_tokens": 400}
        return httpx.post(self.url, json=defaults | fields, timeout=TIMEOUT)

    def choices(self, **fields):
        response = self.post(**fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"]

    def texts(self, **fields):
        choices = self.choices(**fields)
        assert {choice["finish_reason"] for choice in choices} == {"stop"}, choices
        return [choice["message"]["content"] for choice in choices]

    def bias(self, biases):
        tokenizer = tokenizer_of(self.folder)
        ids = {text: tokenizer.encode(text, add_special_tokens=False).ids for text in biases}
        return {"logit_bias": {token: bias for text, bias in biases.items() for token in ids[text]}}


@pytest.fixture(scope="module", params=DEVICES)
def chat(request, tiny_model, tmp_path_factory):
    folder = with_tokenizer(tiny_model("llama"), tmp_path_factory.mktemp("random"))
    with serve(folder, "--device", request.param, *SMALL_CACHE) as address:
        yield Chat(address, folder)


@pytest.fixture(scope="module", params=list(TEMPLATES))
def thinker(request, tiny_model, tmp_path_factory):
    """A random model with a template that thinks and calls tools, and with tokens for the tags."""
    folder = with_tokenizer(tiny_model("llama"), tmp_path_factory.mktemp("thinker"))
    tokenizer = tokenizer_of(folder)
    tokenizer.add_tokens(["<think>", "</think>", "</parameter>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATES[request.param])
    room = ["--hf-overrides", '{"max_position_embeddings": 4096}']
    with serve(folder, "--device", "cpu", *room, *SMALL_CACHE) as address:
        yield Chat(address, folder)


@pytest.mark.parametrize("name", SCHEMAS)
def test_output_meets_the_schema(chat, name):
    texts = chat.texts(n=CHOICES, **schema_format(SCHEMAS[name]), **chat.bias({'"': 6}))
    assert len(set(texts)) > 1
    for text in texts:
        validate(text, SCHEMAS[name])


def test_any_object(chat):
    for text in chat.texts(n=CHOICES, response_format={"type": "json_object"}, **chat.bias({'"': 5, "}": 4, "]": 4})):
        assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_output_matches_the_regex(chat, pattern):
    for text in chat.texts(n=CHOICES, structured_outputs={"regex": pattern}):
        assert re.fullmatch(pattern, text, re.ASCII), text


def test_choice_and_grammar(chat):
    options = ["a|b", 'say "東"', "7"]
    assert set(chat.texts(n=32, temperature=2, structured_outputs={"choice": options})) == set(options)
    for grammar in ['root ::= n ("+" n)?\nn ::= [0-9]', 'start: N ("+" N)?\nN: /[0-9]/']:
        for text in chat.texts(n=CHOICES, structured_outputs={"grammar": grammar}):
            assert re.fullmatch(r"\d(\+\d)?", text)


def test_other_sampling_fields_cannot_break_the_form(chat):
    digits = {"structured_outputs": {"regex": r"\d{2,6}"}}
    assert len(chat.texts(**digits, **chat.bias({"</s>": 100, "x": 100}))[0]) == 2
    assert len(chat.texts(**digits, **chat.bias({"</s>": 100}), min_tokens=4)[0]) == 4
    assert len(chat.texts(**digits, min_tokens=50)[0]) == 6
    assert len(chat.texts(**digits, ignore_eos=True)[0]) == 6


def test_logprobs_are_those_before_the_mask(chat):
    def first_top(**fields):
        return chat.choices(max_tokens=1, logprobs=True, top_logprobs=5, **fields)[0]["logprobs"]["content"][0]

    assert first_top(structured_outputs={"choice": ["7"]})["top_logprobs"] == first_top()["top_logprobs"]


def test_company_changes_no_bits_and_bad_constraints_harm_nobody(chat):
    good = [
        fields | {"logprobs": True, "max_tokens": 60} for fields in ({}, schema_format(PERSON), schema_format(SMALL))
    ]
    alone = [chat.choices(**fields) for fields in good]
    many_ways = object_of(**{f"p{i}": SMALL for i in range(1500)}) | {"required": [], "maxProperties": 900}
    bad = {
        "Unsupported type": schema_format({"type": "text"}),
        "larger than 1024 KiB": schema_format({"enum": ["x" * 2_000_000]}),
        "too complex": schema_format(many_ways),
    }
    with ThreadPoolExecutor(16) as pool:
        refusals = {reason: pool.submit(chat.post, **fields) for reason, fields in bad.items()}
        assert list(pool.map(lambda fields: chat.choices(**fields), good * 4)) == alone * 4
    for reason, refusal in refusals.items():
        assert refusal.result().status_code == 400
        assert reason in refusal.result().json()["error"]["message"]


@pytest.mark.parametrize("newline_bias", [0, 100])
@pytest.mark.parametrize("thinking", [True, False])
def test_the_schema_starts_where_the_answer_starts(thinker, thinking, newline_bias):
    bias = thinker.bias({"\n": newline_bias, "</think>": newline_bias or 5, "<think>": 100 if newline_bias else 5})
    bias["logit_bias"] |= thinker.bias({"</s>": 100})["logit_bias"]
    choices = thinker.choices(
        n=CHOICES,
        return_token_ids=True,
        chat_template_kwargs={"enable_thinking": thinking},
        **schema_format(PERSON),
        **bias,
    )
    end_of_thought = tokenizer_of(thinker.folder).token_to_id("</think>")
    assert not thinking or any(end_of_thought in choice["token_ids"] for choice in choices)
    for choice in choices:
        assert choice["finish_reason"] == "stop"
        validate(choice["message"]["content"], PERSON)


@pytest.mark.parametrize("named", [False, True])
def test_a_forced_call_meets_its_tools_schema(thinker, named):
    tools = {
        "find": object_of(q={"type": "string"}, n=SMALL, mode={"enum": ["fast", "90210"]}),
        "sum": object_of(terms={"type": "array", "items": SMALL, "maxItems": 3}, exact={"type": "boolean"}),
        "now": object_of(),
    }
    choices = thinker.choices(
        n=2 * CHOICES,
        max_tokens=1500,
        tools=[{"type": "function", "function": {"name": name, "parameters": tools[name]}} for name in tools],
        tool_choice={"type": "function", "function": {"name": "find"}} if named else "required",
        **thinker.bias({'"': 6, "</think>": 9, "</parameter>": 9, "</s>": 5}),
    )
    for choice in choices:
        assert choice["message"].get("tool_calls"), choice
    calls = [call["function"] for choice in choices for call in choice["message"]["tool_calls"]]
    names = {call["name"] for call in calls}
    assert names == {"find"} if named else len(names) > 1
    assert not any(choice["message"]["content"] or choice["finish_reason"] == "length" for choice in choices)
    for call in calls:
        validate(call["arguments"], tools[call["name"]])


@pytest.mark.hub
def test_a_real_model_fills_in_the_form():
    with serve(REAL_MODEL, "--device", "cpu", *SMALL_CACHE) as address:
        chat = Chat(address)
        [person] = chat.texts(
            prompt="Ada is a pilot, aged 36. Describe her in JSON.", temperature=0, **schema_format(PERSON)
        )
        validate(person, PERSON)
        assert json.loads(person)["name"] == "Ada"
        cities = {"choice": ["Rome", "Paris", "Oslo"]}
        assert chat.texts(prompt="What is the capital of France?", temperature=0, structured_outputs=cities) == [
            "Paris"
        ]
