"""A server stays within the memory that it was given, and on a CPU touches only what it uses."""

import json
import os
import re
from pathlib import Path

import pytest

from completions import call, complete, random_prompts
from program import StartError, serve

MIB = 2**20
VOCAB_SIZE = 16384
# Light weights and a heavy cache: 8 KiB a token.
SHAPE = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 8}
NARROW = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}


def serve_shape(*flags, log=None, **changes):
    overrides = json.dumps(SHAPE | {"vocab_size": VOCAB_SIZE} | changes)
    return serve("Qwen/Qwen3-0.6B", "--load-format", "dummy", "--hf-overrides", overrides, *flags, log=log)


def host_bytes():
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    return min(total, int(limit.read_text().replace("max", str(total)))) if limit.exists() else total


def peak_resident(address):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{address.pid}/status").read_text())[1]) * 1024


def score_a_long_prompt(address):
    [choice] = complete(address, random_prompts([16000], VOCAB_SIZE), 1, prompt_logprobs=1)
    assert len(choice["prompt_logprobs"]) == 16000


def end_at_every_batch_size(address, vocab_size, mean_tokens):
    """Each size has a graph, and each sequence has penalties."""
    body = {"prompt": random_prompts([8] * 256, vocab_size), "max_tokens": 300, "seed": 1, "temperature": 100}
    fields = {"stop_token_ids": list(range(0, vocab_size, mean_tokens)), "presence_penalty": 0.5}
    assert len(call(address, "/v1/completions", body | fields)["choices"]) == 256


def test_a_prompt_that_fills_95_percent_of_the_cache_is_scored_in_bounded_memory():
    with serve_shape("--device", "cpu", "--max-total-tokens", 16832, **NARROW) as address:
        before = peak_resident(address)
        score_a_long_prompt(address)
        end_at_every_batch_size(address, VOCAB_SIZE, mean_tokens=10)
        assert peak_resident(address) - before < 120 * MIB  # all the logits would take 1,000


@pytest.mark.gpu
def test_cuda_alone_utilization_of_0_4_leaves_the_rest_free(report):
    import torch

    free, total = torch.cuda.mem_get_info()
    flags = ["--load-format", "dummy", "--device", "cuda", "--gpu-memory-utilization", 0.4]
    with serve("Qwen/Qwen3.5-0.8B", *flags) as address:
        score_a_long_prompt(address)
        end_at_every_batch_size(address, call(address, "/server_info")["vocab_size"], mean_tokens=100)
        share = (free - torch.cuda.mem_get_info()[0]) / total
    report(f"cuda --gpu-memory-utilization 0.4 took {share:.4f} of the card")
    assert 0.37 < share <= 0.4


def test_the_host_is_touched_only_as_it_is_used_and_idle_entries_are_bounded():
    with serve_shape("--device", "cpu", "--gpu-memory-utilization", 2**30 / host_bytes()) as address:
        info, before = call(address, "/server_info"), peak_resident(address)
        assert before < 100 * MIB < info["cache_bytes"]
        complete(address, random_prompts([1000], VOCAB_SIZE), 1)
        assert 8 * 1000 * 1024 <= peak_resident(address) - before < 40 * MIB

        # A sixteenth of the memory may hold prefixes that nothing uses.
        for seed in range(info["cache_tokens"] // 8 // 256):
            complete(address, random_prompts([256], VOCAB_SIZE, seed), 1)
        assert peak_resident(address) - before < info["cache_bytes"] / 12 + 20 * MIB


def test_what_fits_is_served_and_said_unless_more_was_asked_for():
    log = []
    with serve_shape("--device", "cpu", "--max-total-tokens", 1000, log=log) as address:
        info = call(address, "/server_info")
        assert info["max_model_len"] == info["cache_tokens"] == 960
    assert "limited to that, not the model's 40960" in "".join(log)
    with (
        pytest.raises(StartError, match=r"--max-model-len 2000.* 960 tokens.*--max-total-tokens"),
        serve_shape("--device", "cpu", "--max-total-tokens", 1000, "--max-model-len", 2000),
    ):
        pass
