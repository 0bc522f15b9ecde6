"""A request's ids and logprobs depend only on the request."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from completions import SMALL_CACHE, call, complete, random_prompts
from program import DEVICES, serve
from test_full_size import QWEN3_5_4B
from tiny_models import VOCAB_SIZE, qwen3_5_config

PROMPTS = random_prompts([1, 2, 17, 63, 64, 65, 300, 5, 128, 129, 31, 191, 3, 100, 257, 9, 570, 40], VOCAB_SIZE)
FIELDS = {"max_tokens": 80, "logprobs": 2}
REQUESTS = [
    FIELDS | {"temperature": 0, "prompt_logprobs": 1},
    FIELDS | {"temperature": 0.9, "seed": 7, "top_k": 200, "top_p": 0.95, "repetition_penalty": 1.1},
]

PREEMPTING = ["--max-total-tokens", 768, "--max-model-len", 704, "--max-num-seqs", 48]
SETTINGS = {
    "steps of 50 tokens": ["--max-num-batched-tokens", 50, "--max-num-seqs", 7, "--max-total-tokens", 16384],
    "steps of 4096 tokens": ["--max-num-batched-tokens", 4096, *SMALL_CACHE],
    "preemption": PREEMPTING,
}
DEVICE_SETTINGS = {
    "cpu": {"1 thread": ["--threads", 1, *SMALL_CACHE], "3 threads": ["--threads", 3, *SMALL_CACHE]},
    "cuda": {"no graphs": ["--enforce-eager", *SMALL_CACHE]},
}


def one_by_one(address):
    return [complete(address, [prompt], **fields)[0] for fields in REQUESTS for prompt in PROMPTS]


def all_at_once(address):
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        batches = pool.map(lambda fields: complete(address, PROMPTS, **fields), REQUESTS)
        return [choice for batch in batches for choice in batch]


def bits(choice):
    """The prompt's positions and then the generated ones. JSON numbers are equal only if the floats are."""
    logprobs = choice["logprobs"]
    generated = zip(choice["token_ids"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    return {"prompt": choice.get("prompt_logprobs") or [], "generated": list(generated)}


def first_difference(expected, actual):
    for number, (left, right) in enumerate(zip(map(bits, expected), map(bits, actual), strict=True)):
        for part in left:
            for position, (alone, here) in enumerate(zip(left[part], right[part], strict=True)):
                if alone != here:
                    return f"request {number}, {part} position {position}: {alone} alone, but {here}"
    return None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3_5"])
@pytest.mark.parametrize("device", DEVICES)
def test_load_and_settings_change_no_bit(tiny_model, device, name, dtype):
    model = [tiny_model(name), "--device", device, "--dtype", dtype, "--language-model-only"]
    with serve(*model, *SMALL_CACHE) as address:
        alone = one_by_one(address)
        results = {"among others": all_at_once(address)}
        counters = {"among others": call(address, "/server_info")}
    for setting, flags in (SETTINGS | DEVICE_SETTINGS[device]).items():
        with serve(*model, *flags) as address:
            results[setting] = all_at_once(address)
            counters[setting] = call(address, "/server_info")

    differences = {setting: first_difference(alone, result) for setting, result in results.items()}
    assert not any(differences.values()), "\n".join(f"{key}: {value or 'same'}" for key, value in differences.items())
    assert counters["preemption"]["preemptions"] > 0
    assert counters["among others"]["preemptions"] == 0
    if device == "cuda":
        assert counters["among others"]["graph_replays"] > 0
        assert counters["no graphs"]["graph_replays"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cuda_batches_change_no_bit_at_real_layer_sizes(tmp_path, dtype):
    """Each batch size takes other tiles, and only long pipelines over many steps show a race."""
    config = qwen3_5_config(tied=True, **(QWEN3_5_4B | {"num_hidden_layers": 8}))
    (tmp_path / "config.json").write_text(json.dumps(config))
    prompts = random_prompts([64] * 48, QWEN3_5_4B["vocab_size"])
    fields = {"max_tokens": 512, "logprobs": 0, "seed": 3, "temperature": 1}
    flags = ["--device", "cuda", "--dtype", dtype, "--load-format", "dummy", "--max-total-tokens", 32768]
    with serve(tmp_path, *flags, "--max-num-seqs", 48) as address:
        alone = [complete(address, [prompt], **fields)[0] for prompt in prompts[:9]]
        for batch in (9, 16, 17, 32, 48):
            together = complete(address, prompts[:batch], **fields)
            assert first_difference(alone, together[:9]) is None, f"among {batch}"
