"""The generating routes, through the official client."""

import itertools
import json
import shutil
import struct

import pytest

from completions import SMALL_CACHE, call
from program import serve
from text_model import tokenizer_of, with_tokenizer

openai = pytest.importorskip("openai")

MESSAGES = [{"role": "user", "content": "hello 東京 🙂"}]
PROMPT = "the rain in 東京"


def client_of(address):
    return openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return with_tokenizer(tiny_model("qwen2"), tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def tokenizer(model):
    return tokenizer_of(model)


@pytest.fixture(scope="module")
def address(model):
    # Equal requests then have equal usage.
    with serve(model, "--served-model-name", "tiny", "--no-enable-prefix-caching", *SMALL_CACHE) as address:
        yield address


@pytest.fixture(scope="module")
def client(address):
    return client_of(address)


def extras(fields):
    return {"max_tokens": 24, "seed": 1, "ignore_eos": True, "return_token_ids": True} | fields


def complete(client, prompt=PROMPT, stream=False, **fields):
    return client.completions.create(model="tiny", prompt=prompt, stream=stream, extra_body=extras(fields))


def chat(client, messages=MESSAGES, stream=False, **fields):
    return client.chat.completions.create(model="tiny", messages=messages, stream=stream, extra_body=extras(fields))


def joined(earlier, later):
    """Adds up chunks as a client does."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: joined(earlier.get(key), value) for key, value in later.items()}
    return earlier + later if isinstance(earlier, str | list) else later


def choices_of_stream(chunks):
    choices = {}
    for choice in (choice.to_dict() for chunk in chunks for choice in chunk.choices):
        earlier = choices.get(choice["index"], {})
        assert earlier.get("finish_reason") is None
        choices[choice["index"]] = joined(earlier, choice)
    return [choices[index] for index in range(len(choices))]


def test_models(client):
    (listed,) = client.models.list()
    assert (listed.id, listed.max_model_len) == ("tiny", 1024)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"logprobs": 0, "temperature": 0},
        {"logprobs": 3, "n": 3, "echo": True, "prompt_logprobs": 1, "prompt": [PROMPT, [5, 6, 7]]},
        {"stop": ["e", "never seen"], "max_tokens": 200},
        {"echo": True, "logprobs": 2, "max_tokens": 0},
    ],
)
def test_streamed_completion_equals_whole(client, fields):
    whole = complete(client, **fields)
    chunks = list(complete(client, stream=True, stream_options={"include_usage": True}, **fields))
    assert choices_of_stream(chunks) == [choice.to_dict() for choice in whole.choices]
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)
    assert whole.usage.completion_tokens == sum(len(choice.token_ids) for choice in whole.choices)
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[0].id != whole.id


@pytest.mark.parametrize("fields", [{}, {"n": 4, "logprobs": True, "top_logprobs": 2}, {"stop": "e"}])
def test_streamed_chat_equals_whole(client, fields):
    whole = chat(client, **fields)
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(chat(client, stream=True, stream_options=options, **fields))
    choices = choices_of_stream(chunks)
    for choice in choices:
        choice["message"] = choice.pop("delta")
    assert choices == [choice.to_dict() for choice in whole.choices]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == fields.get("n", 1)
    assert chunks[-1].usage == chunks[-2].usage == whole.usage
    assert whole.usage.prompt_tokens == len(whole.prompt_token_ids)


def test_the_clients_stream_helper_rebuilds_the_message(client):
    fields = {"logprobs": True, "n": 2}
    with client.chat.completions.stream(model="tiny", messages=MESSAGES, extra_body=extras(fields)) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    for rebuilt, whole in zip(choices, chat(client, **fields).choices, strict=True):
        assert (rebuilt.message.role, rebuilt.message.content) == ("assistant", whole.message.content)
        assert rebuilt.logprobs.content == whole.logprobs.content


def test_every_form_of_prompt_gives_the_same_choice(client, tokenizer):
    ids = tokenizer.encode(PROMPT).ids
    (expected,) = complete(client).choices
    assert expected.prompt_token_ids == ids
    assert expected.text == tokenizer.decode(expected.token_ids)
    assert complete(client, ids).choices == complete(client, [ids]).choices == [expected]
    assert complete(client, add_special_tokens=False).choices[0].prompt_token_ids == ids[1:]
    several = complete(client, ["other", PROMPT], n=2)
    assert [choice.index for choice in several.choices] == [0, 1, 2, 3]
    assert several.choices[2].token_ids == expected.token_ids
    assert several.usage.prompt_tokens == len(ids) + len(tokenizer.encode("other").ids)


def test_lengths(client):
    unset = client.completions.create(model="tiny", prompt=PROMPT, extra_body={"ignore_eos": True})
    assert unset.usage.completion_tokens == 16
    assert chat(client, max_completion_tokens=3).usage.completion_tokens == 3
    for max_tokens in (None, 200):
        full = complete(client, [5] * 1000, max_tokens=max_tokens)
        assert (full.choices[0].finish_reason, full.usage.total_tokens) == ("length", 1024)
    with pytest.raises(openai.BadRequestError, match=r"(?=.*1,?100)(?=.*1,?024)"):
        complete(client, [5] * 1100, stream=True)


def test_stops(client):
    (free,) = complete(client).choices
    token = free.token_ids[5]
    (by_token,) = complete(client, stop_token_ids=[token]).choices
    assert by_token.token_ids == free.token_ids[: free.token_ids.index(token) + 1]
    assert (by_token.finish_reason, by_token.stop_reason) == ("stop", token)
    stop = next(letter for letter in free.text[5:] if letter.isalpha())
    before = free.text[: free.text.index(stop)]
    (by_text,) = complete(client, stop=stop).choices
    assert (by_text.text, by_text.finish_reason, by_text.stop_reason) == (before, "stop", stop)
    assert complete(client, stop=stop, include_stop_str_in_output=True).choices[0].text == before + stop
    (ended,) = complete(client, logit_bias={"2": 100}, ignore_eos=False, min_tokens=3).choices
    assert (ended.token_ids[3:], ended.finish_reason, ended.stop_reason) == ([2], "stop", None)


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_the_tightest_truncation_is_greedy(client, fields):
    assert complete(client, **fields).choices == complete(client, temperature=0).choices != complete(client).choices


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_cut_repeats(client, name):
    def distinct(**fields):
        return len(set(complete(client, temperature=0, max_tokens=300, **fields).choices[0].token_ids))

    assert distinct(**{name: 2}) > distinct()


def test_special_tokens_are_skipped_unless_asked_for(client):
    forced = {"logit_bias": {"1": 100}, "max_tokens": 2}
    assert complete(client, **forced).choices[0].text == ""
    assert complete(client, skip_special_tokens=False, **forced).choices[0].text == "<s><s>"


def test_echo_scores_the_prompt(client, tokenizer):
    text = "the rain in the east"
    encoding = tokenizer.encode(text)
    (choice,) = complete(client, text, echo=True, max_tokens=0, logprobs=2, prompt_logprobs=5).choices
    logprobs = choice.logprobs
    assert (choice.text, choice.token_ids, choice.finish_reason) == (text, [], "length")
    assert "".join(logprobs.tokens) == "<s>" + text
    assert logprobs.text_offset == [start for start, _ in encoding.offsets]
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is choice.prompt_logprobs[0] is None
    for position, token in list(enumerate(encoding.ids))[1:]:
        scored = choice.prompt_logprobs[position]
        assert next(iter(scored)) == str(token)
        assert scored[str(token)]["logprob"] == logprobs.token_logprobs[position]
        assert scored[str(token)]["decoded_token"] == logprobs.tokens[position]
        ranked = sorted(scored.values(), key=lambda entry: -entry["logprob"])
        assert [entry["rank"] for entry in ranked[:5]] == [1, 2, 3, 4, 5]
        assert logprobs.top_logprobs[position] == {
            entry["decoded_token"]: entry["logprob"] for entry in [scored[str(token)], *ranked[:2]]
        }


def test_logprobs_are_exact_floats_under_distinct_names(client):
    (named,) = complete(client, logprobs=20).choices
    (numbered,) = complete(client, logprobs=20, return_tokens_as_token_ids=True).choices
    assert numbered.logprobs.tokens == [f"token_id:{token}" for token in numbered.token_ids]
    values = [list(top.values()) for top in named.logprobs.top_logprobs]
    assert values == [list(top.values()) for top in numbered.logprobs.top_logprobs]
    assert any(name.startswith("bytes:\\x") for top in named.logprobs.top_logprobs for name in top)
    assert all(struct.unpack("f", struct.pack("f", value))[0] == value for value in itertools.chain(*values))


def test_chat_logprobs_carry_each_tokens_bytes(client):
    (choice,) = chat(client, logprobs=True, top_logprobs=3, max_tokens=200, skip_special_tokens=False).choices
    data = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert "\ufffd" in choice.message.content
    assert data.decode(errors="replace") == choice.message.content
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "<s>[user]a</s>[assistant]"),
        ({"add_generation_prompt": False}, "<s>[user]a</s>"),
        ({"chat_template_kwargs": {"opening": "so"}}, "<s>[user]a</s>[assistant]so"),
        ({"messages": [{"role": "developer", "content": "a"}]}, "<s>[system]a</s>[assistant]"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]},
            "<s>[user]a\nb</s>[assistant]",
        ),
        (
            {"messages": [{"role": "assistant", "content": "once"}], "continue_final_message": True},
            "<s>[assistant]once",
        ),
    ],
)
def test_chat_prompts(client, address, tokenizer, fields, expected):
    fields = {"messages": [{"role": "user", "content": "a"}]} | fields
    ids = tokenizer.encode(expected, add_special_tokens=False).ids
    assert chat(client, **fields).prompt_token_ids == call(address, "/tokenize", fields)["tokens"] == ids


def test_tokenize_and_back(address, tokenizer):
    ids = tokenizer.encode(PROMPT).ids
    assert call(address, "/tokenize", {"prompt": PROMPT}) == {"count": len(ids), "max_model_len": 1024, "tokens": ids}
    assert call(address, "/detokenize", {"tokens": ids}) == {"prompt": "<s>" + PROMPT}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "chat template writes tool calls in neither"),
        ({"use_beam_search": True}, "use_beam_search is not implemented"),
        ({"response_format": {"type": "yaml"}}, "response_format.type must be"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "json_schema.schema is required"),
        ({"guided_json": {}, "structured_outputs": {"regex": "a"}}, "second constraint"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text parts"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "robot", "content": "a"}]}, r"messages\[0\].role"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\].content is required"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 10**6}, "logprobs"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1e300}, "top_p"),
        ({"max_tokens": 2**32 + 1}, "max_tokens must be a 32-bit integer"),
        ({"max_tokens": 1.5}, "max_tokens must be"),
        ({"n": 0}, "n must be"),
        ({"n": 2**31 - 1}, "over the limit"),
        ({"stop": [1]}, "item of stop"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"logit_bias": {"5000": 1}}, "5000"),
    ],
)
def test_bad_chat_fields_are_named(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        chat(client, **fields)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize("prompt", [[], [[]], [-1], [1003], [5, "a"], [[5], None], 7, None])
def test_bad_prompts(client, prompt):
    with pytest.raises(openai.BadRequestError, match=r"(?i)prompt|token"):
        complete(client, prompt, echo=True)


def test_settings_are_not_copied_without_bound(client):
    with pytest.raises(openai.BadRequestError, match="too long to repeat"):
        complete(client, [[5]] * 8000, stop_token_ids=[5] * 100000)


def test_fields_that_ask_for_nothing_are_accepted(client):
    harmless = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "user": "a", "top_p": None}
    harmless |= {"vllm_xargs": {"a": 1}, "priority": 3, "cache_salt": "pepper"}
    assert chat(client, max_tokens=24.0, **harmless).choices == chat(client).choices


def test_another_models_name_is_not_found(client):
    with pytest.raises(openai.NotFoundError, match="tiny"):
        client.completions.create(model="other", prompt=PROMPT)


def test_defaults_come_from_the_checkpoint_and_the_command_line(model, tmp_path, client):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    opening = {"opening": "so"}
    flags = ["--served-model-name", "tiny", "--default-chat-template-kwargs", json.dumps(opening), *SMALL_CACHE]
    with serve(tmp_path, *flags) as address:
        assert chat(client_of(address)).choices == chat(client, top_k=1, chat_template_kwargs=opening).choices
        assert chat(client_of(address), top_k=-1, chat_template_kwargs={"opening": ""}).choices == chat(client).choices


def test_a_model_without_a_tokenizer_works_in_ids(tiny_model):
    with serve(tiny_model("qwen2"), "--served-model-name", "tiny", *SMALL_CACHE) as address:
        client = client_of(address)
        (choice,) = client.completions.create(model="tiny", prompt=[5, 6], echo=True, logprobs=1, seed=1).choices
        assert choice.text == ""
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in [5, 6, *choice.token_ids]]
        for refused in (lambda: complete(client), lambda: chat(client), lambda: complete(client, [5], stop="a")):
            with pytest.raises(openai.BadRequestError, match="tokenizer"):
                refused()
