"""Requests to /v1/completions in token ids."""

import random

import httpx

from program import TIMEOUT

# Small enough for many servers to share a device.
SMALL_CACHE = ["--max-total-tokens", 16384, "--max-num-seqs", 48]


def random_prompts(lengths, vocab_size, seed=0):
    generator = random.Random(seed)
    return [generator.choices(range(vocab_size), k=length) for length in lengths]


def call(address, route, body=None):
    # Plain HTTP needs no certificates, and loading them takes longer than a tiny model's answer.
    with httpx.Client(base_url=address, timeout=TIMEOUT, verify=False, trust_env=False) as client:
        response = client.get(route) if body is None else client.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def complete(address, prompts, max_tokens, **fields):
    """Returns each prompt's choices, without their indexes. The prompts are queued together."""
    body = {"prompt": prompts, "max_tokens": max_tokens, "ignore_eos": True, "return_token_ids": True} | fields
    choices = call(address, "/v1/completions", body)["choices"]
    assert [choice.pop("index") for choice in choices] == list(range(len(prompts) * fields.get("n", 1)))
    assert all(len(choice["token_ids"]) == max_tokens for choice in choices)
    return choices
