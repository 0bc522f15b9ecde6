"""What users see of the prefix cache and of a hybrid's state. test_same_bits.py checks that results do not change."""

import json
import shutil

import httpx
import pytest

from completions import call, random_prompts
from program import DEVICES, SHARED, TIMEOUT, serve
from text_model import tokenizer_of, with_tokenizer
from tiny_models import VOCAB_SIZE

# As Qwen3.5's does, it opens a thought for the new answer and drops those of earlier ones.
THINKING_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>\n{% endif %}"
)
LONG_CONTEXT = ["--hf-overrides", '{"max_position_embeddings": 8192}']
SMALL_CACHE = ["--max-total-tokens", 16384, "--max-num-seqs", 8]


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    folder = with_tokenizer(tiny_model("qwen3_5"), tmp_path_factory.mktemp("hybrid"))
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    return folder


@pytest.fixture(scope="module", params=DEVICES)
def address(request, model):
    with serve(model, "--device", request.param, *LONG_CONTEXT, *SMALL_CACHE) as address:
        yield address


def generate(address, route="/v1/completions", **fields):
    """Returns the choices and the usage."""
    reply = call(address, route, {"max_tokens": 20, "seed": 1, "ignore_eos": True} | fields)
    return reply["choices"], reply["usage"] | reply["usage"]["prompt_tokens_details"]


def ten_endings_hit_and_change_nothing(address):
    prefix, *endings = random_prompts([400, *range(210, 0, -21)], VOCAB_SIZE)
    hits = []
    for number, ending in enumerate(endings):
        cold, cold_usage = generate(address, prompt=prefix + ending, logprobs=1, cache_salt=f"cold {number}")
        warm, usage = generate(address, prompt=prefix + ending, logprobs=1)
        assert warm == cold
        assert cold_usage["cached_tokens"] == 0
        hits.append(usage["cached_tokens"])
    # The second shows where the prompts part.
    assert hits == [0, 0] + [384] * 8


def a_whole_cached_prompt_gives_the_same_reply(address):
    for seed, length in enumerate([255, 256, 257, 272, 300], start=1):
        [prompt] = random_prompts([length], VOCAB_SIZE, seed)
        replies = [generate(address, prompt=prompt, max_tokens=1, logprobs=5) for _ in range(3)]
        assert replies[0][0] == replies[1][0] == replies[2][0]
        assert length - 80 <= replies[1][1]["cached_tokens"] < length


def a_turn_computes_little_more_than_what_is_new(address):
    def count(text):
        return len(call(address, "/tokenize", {"prompt": text})["tokens"])

    system = "Rule " + " ".join(map(str, range(2000)))
    messages = [{"role": "system", "content": system[: len(system) * 4000 // count(system)]}]
    answer = None
    for turn in range(5):
        question = f"Question {turn}: " + "why is that so? " * (1 + 3 * turn)
        messages.append({"role": "user", "content": question})
        before = call(address, "/server_info")["computed_tokens"]
        _, usage = generate(address, "/v1/chat/completions", messages=messages, max_tokens=100)
        computed = call(address, "/server_info")["computed_tokens"] - before - 99
        assert computed == usage["prompt_tokens"] - usage["cached_tokens"]
        assert computed > 3800 if answer is None else computed <= count(answer) + count(question) + 128
        answer = "It is so. " * (2 + 5 * turn)
        messages.append({"role": "assistant", "content": "<think>\n" + "Let me see. " * 30 + f"</think>\n\n{answer}"})


def seeded_choices_differ_repeat_and_share_a_prefill(address):
    [prompt] = random_prompts([150], VOCAB_SIZE, seed=9)
    body = {"prompt": prompt, "n": 4, "seed": 5, "temperature": 1, "max_tokens": 30, "ignore_eos": True}

    def stream():
        fields = {"stream": True, "return_token_ids": True}
        text = httpx.post(f"{address}/v1/completions", json=body | fields, timeout=TIMEOUT, trust_env=False).text
        *events, done = (event.removeprefix("data: ") for event in text.strip("\n").split("\n\n"))
        choices = [choice for event in events for choice in json.loads(event)["choices"]]
        assert done == "[DONE]"
        assert sorted(choice["index"] for choice in choices if choice["finish_reason"] == "length") == [0, 1, 2, 3]
        return [tuple(token for c in choices if c["index"] == index for token in c["token_ids"]) for index in range(4)]

    before = call(address, "/server_info")["computed_tokens"]
    first = stream()
    assert call(address, "/server_info")["computed_tokens"] - before == 150 + 4 * 29
    assert len(set(first)) == 4
    assert stream() == first


def test_a_hybrid_reuses_prefixes(address):
    """One test, so that parallel workers do not each start a server."""
    ten_endings_hit_and_change_nothing(address)
    a_whole_cached_prompt_gives_the_same_reply(address)
    a_turn_computes_little_more_than_what_is_new(address)
    seeded_choices_differ_repeat_and_share_a_prefill(address)


@pytest.mark.shared
def test_turns_hit_under_qwen3_5s_own_template(model, tmp_path):
    tokenizer = tokenizer_of(shutil.copytree(model, tmp_path, dirs_exist_ok=True))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    flags = ["--chat-template", SHARED / "models/Qwen3.5-4B/chat_template.jinja", *LONG_CONTEXT, *SMALL_CACHE]
    with serve(tmp_path, "--device", "cpu", *flags) as address:
        a_turn_computes_little_more_than_what_is_new(address)


def test_half_a_character_and_stray_special_tokens_are_just_text(model):
    half, special = map(tokenizer_of(model).token_to_id, ["æ", "<s>"])  # the first spells 東's first byte
    with serve(model, "--device", "cpu", *SMALL_CACHE) as address:
        for token, expected in [(half, "\ufffd" * 3), (special, "<s>" * 3)]:
            fields = {"max_tokens": 3, "logit_bias": {token: 100}, "skip_special_tokens": False}
            assert generate(address, prompt="Hi", **fields)[0][0]["text"] == expected
            [choice], _ = generate(
                address, "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], **fields
            )
            assert expected in (choice["message"]["content"], choice["message"].get("reasoning"))
