"""Real templates and tokenizers, through each route."""

import json
import lzma
from contextlib import contextmanager

import httpx
import pytest
from tokenizers import Tokenizer

from completions import SMALL_CACHE, call
from program import SHARED, serve
from scripted_model import SEARCH, save_scripted_model
from tiny_models import TINY_MODELS

pytestmark = pytest.mark.shared

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Well?"}


def template_of(model):
    return SHARED / "models" / model / "chat_template.jinja"


def render(model, messages, **variables):
    from transformers.utils.chat_template_utils import render_jinja_template

    template = template_of(model).read_text()
    return render_jinja_template([messages], chat_template=template, add_generation_prompt=True, **variables)[0][0]


def prompt_of(address, messages, **fields):
    ids = call(address, "/tokenize", {"messages": messages} | fields)["tokens"]
    return call(address, "/detokenize", {"tokens": ids})["prompt"]


@pytest.mark.parametrize(
    ("model", "recognized"),
    [
        ("Qwen3-0.6B", "reasoning, tool calls in JSON"),
        ("Qwen3-VL-30B-A3B-Instruct", "no reasoning, tool calls in JSON"),
        ("Qwen2.5-7B-Instruct", "no reasoning, tool calls in JSON"),
        ("Qwen3.5-4B", "reasoning, tool calls in XML"),
        ("Qwen3.5-0.8B", "reasoning, tool calls in XML"),
        ("Llama-3.2-1B-Instruct", None),
        ("gemma-3-27b-it", None),
    ],
)
def test_real_templates(tmp_path, model, recognized):
    chains = save_scripted_model(tmp_path, "json")
    log = []
    with serve(tmp_path, "--chat-template", template_of(model), *SMALL_CACHE, log=log) as address:
        assert [line for line in log if line.startswith("chat: ")] == [f"chat: {recognized}\n"] * bool(recognized)

        earlier = prompt_of(address, [SYSTEM, USER])
        for role in ("system", "developer"):
            later = [{"role": role, "content": "In French."}, {"role": "user", "content": "And?"}]
            prompt = prompt_of(address, [SYSTEM | {"role": role}, USER, *later])
            assert prompt.startswith(earlier[: earlier.index("Well?")] + "Well?")
            assert prompt.index("Well?") < prompt.index("In French.") < prompt.index("And?")

        body = {"messages": [USER], "logit_bias": {chains["plain"][0]: 100}}
        message = call(address, "/v1/chat/completions", body)["choices"][0]["message"]
        assert message["reasoning" if model == "Qwen3.5-4B" else "content"] == "Just an answer."

        if recognized:
            tools = [{"type": "function", "function": SEARCH}]
            arguments = {"q": "东京", "n": 3}
            as_object, as_text = (
                [
                    USER,
                    {
                        "role": "assistant",
                        "content": "",
                        "tool_calls": [{"function": {"name": "search", "arguments": it}}],
                    },
                    {"role": "tool", "content": "found"},
                ]
                for it in (arguments, json.dumps(arguments))
            )
            assert prompt_of(address, as_text, tools=tools) == render(model, as_object, tools=tools)


@contextmanager
def serve_tokenizer(folder, name, *flags):
    for packed in (SHARED / "tokenizers" / name).iterdir():
        (folder / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "hidden_size": 16, "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(TINY_MODELS["qwen3"].config | sizes))
    with serve(folder, "--load-format", "dummy", *SMALL_CACHE, *flags) as address:
        yield address, tokenizer


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    flags = ["--chat-template", template_of("gemma-3-27b-it"), "--max-model-len", 2048]
    with serve_tokenizer(tmp_path_factory.mktemp("gemma"), "gemma3", *flags) as served:
        yield served


def test_every_route_gives_gemma_one_bos(gemma):
    address, tokenizer = gemma
    text = render("gemma-3-27b-it", [SYSTEM, USER], bos_token="<bos>")
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    assert ids.count(2) == 1
    brief = {"max_tokens": 1, "return_token_ids": True}
    assert call(address, "/v1/chat/completions", {"messages": [SYSTEM, USER]} | brief)["prompt_token_ids"] == ids
    assert call(address, "/tokenize", {"messages": [SYSTEM, USER]})["tokens"] == ids
    for prompt in (text, text.removeprefix("<bos>")):
        assert call(address, "/tokenize", {"prompt": prompt})["tokens"] == ids
        assert call(address, "/v1/completions", {"prompt": prompt} | brief)["choices"][0]["prompt_token_ids"] == ids
        body = {
            "text": prompt,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        assert [entry[1] for entry in call(address, "/generate", body)["meta_info"]["input_token_logprobs"]] == ids
    body = {"instructions": SYSTEM["content"], "input": USER["content"], "max_output_tokens": 1}
    assert call(address, "/v1/responses", body)["usage"]["input_tokens"] == len(ids)
    body = {"system": SYSTEM["content"], "messages": [USER], "max_tokens": 1}
    usage = call(address, "/v1/messages", body)["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == len(ids)
    assert call(address, "/v1/messages/count_tokens", body) == {"input_tokens": len(ids)}


@pytest.mark.parametrize("text", ["a" * 200_000, "नमस्ते दुनिया, क्षत्रिय", "สวัสดีครับ น้ำที่นี่"], ids=["a", "Hindi", "Thai"])
def test_awkward_texts_get_the_reference_ids(gemma, text):
    address, tokenizer = gemma
    assert call(address, "/tokenize", {"prompt": text})["tokens"] == tokenizer.encode(text).ids


def test_the_context_limit_is_never_silent(gemma):
    address, _ = gemma
    answer = call(address, "/v1/completions", {"prompt": [5] * 2000, "max_tokens": 200, "ignore_eos": True})
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", 2048)
    refusal = httpx.post(f"{address}/generate", json={"input_ids": [5] * 2100}, verify=False, trust_env=False)
    assert refusal.status_code == 400
    assert all(count in refusal.text for count in ("2100", "2048"))
