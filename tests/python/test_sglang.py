"""SGLang's /generate, against /v1/completions."""

import json
import re

import httpx
import pytest

from completions import SMALL_CACHE, call
from program import serve
from text_model import tokenizer_of, with_tokenizer

TEXT = "the rain in 東京"
SAMPLING = {"max_new_tokens": 30, "sampling_seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return with_tokenizer(tiny_model("qwen2"), tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def address(model):
    with serve(model, "--no-enable-prefix-caching", *SMALL_CACHE) as address:
        yield address


def post(address, body):
    return httpx.post(f"{address}/generate", json=body, verify=False, trust_env=False, timeout=60)


def generate(address, sampling=None, **fields):
    body = {"text": TEXT, "rid": "mine", "sampling_params": SAMPLING | (sampling or {})} | fields
    return call(address, "/generate", body)


def test_it_matches_a_completion(address, model):
    body = {"prompt": TEXT, "max_tokens": 30, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    (choice,) = call(address, "/v1/completions", body | {"echo": True, "logprobs": 0})["choices"]
    prompt = choice["prompt_token_ids"]
    logprobs = choice["logprobs"]["token_logprobs"]
    expected = [[logprob, token, None] for logprob, token in zip(logprobs, prompt + choice["token_ids"], strict=True)]
    answer = generate(address, return_logprob=True, logprob_start_len=0, top_logprobs_num=2)
    meta = answer["meta_info"]
    assert (TEXT + answer["text"], answer["output_ids"]) == (choice["text"], choice["token_ids"])
    assert meta["input_token_logprobs"] + meta["output_token_logprobs"] == expected
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("mine", len(prompt), 30)
    assert meta["finish_reason"] == {"type": "length", "length": 30}
    assert [top and len(top) for top in meta["input_top_logprobs"] + meta["output_top_logprobs"]] == [None] + [2] * (
        len(expected) - 1
    )

    later = generate(address, text=None, input_ids=prompt, return_logprob=True, logprob_start_len=2)["meta_info"]
    assert later["input_token_logprobs"] == [[None, prompt[2], None], *expected[3 : len(prompt)]]
    named = generate(address, text="a", return_logprob=True, return_text_in_logprobs=True)["meta_info"]
    assert named["input_token_logprobs"] == [[None, tokenizer_of(model).token_to_id("a"), "a"]]


def test_a_stream_is_cumulative(address):
    sampling = SAMPLING | {"max_new_tokens": 300}
    body = {"text": TEXT, "rid": "mine", "sampling_params": sampling, "return_logprob": True}
    *events, done, rest = post(address, body | {"stream": True}).text.split("\n\n")
    *earlier, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert (done, rest) == ("data: [DONE]", "")
    assert all(last["text"].startswith(it["text"]) and it["meta_info"]["finish_reason"] is None for it in earlier)
    whole = call(address, "/generate", body)
    assert whole["meta_info"].pop("e2e_latency") > 0 < last["meta_info"].pop("e2e_latency")
    assert last == whole


def test_batches_are_lists(address):
    alone = generate(address)["output_ids"]
    assert [answer["output_ids"] for answer in generate(address, text=[TEXT])] == [alone]
    settings = [SAMPLING | {"max_new_tokens": 3, "n": 2}, SAMPLING]
    answers = generate(address, text=["a", TEXT], sampling_params=settings, rid=["x", "y"])
    assert [(it["meta_info"]["id"], len(it["output_ids"])) for it in answers] == [("x", 3), ("x", 3), ("y", 30)]
    assert answers[2]["output_ids"] == alone


def test_stops_say_what_matched(address):
    free = generate(address)
    token, letter = free["output_ids"][5], next(letter for letter in free["text"] if letter.isalpha())
    assert generate(address, {"stop_token_ids": [token]})["meta_info"]["finish_reason"] == {
        "type": "stop",
        "matched": token,
    }
    stopped = generate(address, {"stop": letter, "no_stop_trim": True})
    assert (stopped["text"][-1], stopped["meta_info"]["finish_reason"]) == (letter, {"type": "stop", "matched": letter})


def test_a_regex_is_followed(address):
    assert re.fullmatch("[a-e]{3}-[0-9]", generate(address, {"regex": "[a-e]{3}-[0-9]", "ignore_eos": False})["text"])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "either text or input_ids"),
        ({"text": "a", "image_data": "cat.png"}, "image_data is not implemented"),
        ({"text": "a", "sampling_params": {"stop_regex": "a"}}, "sampling_params.stop_regex"),
        ({"text": "a", "sampling_params": {"top_k": "a"}}, "sampling_params.top_k"),
        ({"text": ["a", "b"], "sampling_params": [{}]}, "2 prompts"),
        ({"input_ids": [[]]}, "empty"),
    ],
)
def test_refusals(address, body, cause):
    response = post(address, body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
