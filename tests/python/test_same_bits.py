"""A request's ids, logprobs and experts depend only on the request."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from completions import call, complete, random_prompts
from program import DEVICES, serve
from stored_formats import as_fp8, as_gguf
from tiny_models import TINY_MODELS, VOCAB_SIZE

PAGE = 64
OUTPUT = 48
DTYPES = ["float32", "auto"]
KINDS = {"dense": "qwen3", "experts": "qwen3_moe", "windowed": "gemma3", "hybrid": "qwen3_5"}
WRITERS = {"BF16": None, "FP8": as_fp8, "GGUF": as_gguf}

SAMPLED = {"logprobs": 2, "temperature": 0.9, "seed": 7, "top_k": 200, "top_p": 0.95}
SCORED = {"logprobs": 0, "temperature": 0, "prompt_logprobs": 1}
PENALIZED = {"logprobs": 0, "temperature": 1, "seed": 8, "repetition_penalty": 1.1, "n": 2}


def positions(choice):
    """JSON numbers are equal only if the floats are."""
    logprobs = choice["logprobs"]
    yield from enumerate(choice.get("prompt_logprobs") or [])
    yield from enumerate(zip(choice["token_ids"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True))
    yield from enumerate(choice.get("routed_experts") or [])


def first_difference(expected, actual):
    for number, choices in enumerate(zip(expected, actual, strict=True)):
        for left, right in zip(*map(positions, choices), strict=True):
            if left != right:
                return f"choice {number}: {left} became {right}"
    return None


class Trial:
    """Sends probes alone to a plain server, and then to one that is short of memory and uses every trick."""

    def __init__(self, model, device, dtype, lengths, vocab_size, has_experts, crowd=64):
        self.dtype, self.crowd = dtype, crowd
        self.model = [*model, "--device", device, "--dtype", dtype, "--max-model-len", max(lengths) + 2 * OUTPUT]
        self.probes = random_prompts(lengths, vocab_size)
        # These fit a page each until all have been admitted, and then need another, which the youngest must give up.
        self.others = random_prompts([25 + i % 12 for i in range(crowd - len(lengths))], vocab_size, seed=1)
        self.pages = sum(math.ceil(length / PAGE) for length in lengths) + len(self.others) + crowd // 3
        self.step_tokens = max(333, sum(lengths) // 5)
        self.sampled = SAMPLED | {"return_routed_experts": has_experts}
        self.differences = {}

    def compare(self, situation, expected, actual):
        if difference := first_difference(expected, actual):
            self.differences[situation] = difference

    def all_kinds(self, address, others, **fields):
        batches = [(self.probes + others, self.sampled), (self.probes[1:-1:2], SCORED), (self.probes[-2:-1], PENALIZED)]
        with ThreadPoolExecutor(len(batches)) as pool:
            return list(pool.map(lambda batch: complete(address, batch[0], OUTPUT, **batch[1], **fields), batches))

    def run_alone(self):
        flags = ["--max-num-seqs", 1, "--no-enable-prefix-caching", "--enforce-eager", "--threads", 1]
        with serve(*self.model, *flags, "--max-num-batched-tokens", 4096) as address:
            results = self.all_kinds(address, [])
            info = call(address, "/server_info")
        assert (info["preemptions"], info["cached_tokens"], info["graph_replays"]) == (0, 0, 0)
        return results

    def run(self):
        """Returns the RMS difference between scoring a completion and generating it."""
        alone, scored, penalized = self.run_alone()
        count = len(self.probes)
        flags = ["--max-num-seqs", self.crowd, "--max-total-tokens", self.pages * PAGE, "--threads", 3]
        with serve(*self.model, *flags, "--max-num-batched-tokens", self.step_tokens) as address:

            def send(prompts, **fields):
                return complete(address, prompts, OUTPUT, **self.sampled, **fields)

            crowd = send(self.others + self.probes)
            self.compare(f"preempted, among {self.crowd - 1} others", alone, crowd[-count:])
            before = call(address, "/server_info")
            assert before["preemptions"] > 0

            self.compare("cached, among up to 23 others", alone, send(self.probes + self.others[: 24 - count])[:count])
            after = call(address, "/server_info")
            assert after["cached_tokens"] - before["cached_tokens"] >= len(self.probes[-1]) - 2 * PAGE
            assert after["graph_replays"] > 0

            # Generated pages may serve a later prompt only if they hold the bits that it would compute.
            turns = [probe + choice["token_ids"] for probe, choice in zip(self.probes, alone, strict=True)][-3:-1]
            self.compare("a cached next turn", send(turns, cache_salt="cold"), send(turns))

            mixed = self.all_kinds(address, self.others, cache_salt="mixed")
            self.compare("cold, in a mixed crowd", alone + crowd[:-count], mixed[0])
            self.compare("scored, in a mixed crowd", scored, mixed[1])
            self.compare("forked and penalized, in a mixed crowd", penalized, mixed[2])

            rescored = complete(address, turns, 1, prompt_logprobs=0)
        assert not self.differences, "\n".join(f"{self.dtype}, {key}: {text}" for key, text in self.differences.items())

        gaps = [
            entry[str(token)]["logprob"] - logprob
            for again, choice in zip(rescored, alone[-3:-1], strict=True)
            for entry, token, logprob in zip(
                again["prompt_logprobs"][-OUTPUT:],
                choice["token_ids"],
                choice["logprobs"]["token_logprobs"],
                strict=True,
            )
        ]
        return math.sqrt(sum(gap**2 for gap in gaps) / len(gaps))


def check(report, name, model, device, dtypes=DTYPES, **traffic):
    gaps = {dtype: Trial(model, device, dtype, **traffic).run() for dtype in dtypes}
    report(f"{device} {name}, RMS of scored less generated: " + ", ".join(f"{d} {gap:.1e}" for d, gap in gaps.items()))
    assert gaps.get("float32", 0) < 1e-4
    assert device != "cpu" or not any(gaps.values())


# The longest spans several of attention's splits on either device, and many windows.
TINY = {"lengths": [1, 17, 63, 64, 65, 129, 200, 600], "vocab_size": VOCAB_SIZE}


@pytest.mark.parametrize("weights", WRITERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("device", DEVICES)
def test_load_and_settings_change_no_bit(tiny_model, tmp_path, report, device, kind, weights):
    write = WRITERS[weights]
    model = write(TINY_MODELS[KINDS[kind]], tmp_path).path if write else tiny_model(KINDS[kind])
    check(report, f"{kind} {weights}", [model], device, has_experts=kind == "experts", **TINY)


@pytest.mark.parametrize("device", DEVICES)
def test_nor_with_an_fp8_cache(tiny_model, report, device):
    model = [tiny_model("gemma3"), "--kv-cache-dtype", "fp8"]
    check(report, "windowed, FP8 cache", model, device, ["auto"], has_experts=False, **TINY)


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": [f"{kind}_attention" for kind in kinds]}


# For each kind: its layers, a model for a GPU, and one for a CPU.
REAL_SIZES = {
    "dense": (layers("full"), "Qwen/Qwen3-32B-FP8", "Qwen/Qwen3-0.6B-FP8"),
    "experts": (layers("full"), "Qwen/Qwen3-30B-A3B-FP8", "Qwen/Qwen3-30B-A3B:Q4_K_M"),
    "windowed": (layers("sliding"), "google/gemma-3-27b-it:Q5_K_M", "google/gemma-3-1b-it:Q5_K_M"),
    "hybrid": (layers("linear", "full"), "Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-0.8B"),
}
REAL_TRAFFIC = {
    "cuda": {"lengths": [1, 65, 700, 1100, 4500], "vocab_size": 32000},
    "cpu": {"lengths": [1, 17, 65, 540], "vocab_size": 2000, "crowd": 10},
}


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("dense", "float32"),
        ("dense", "auto"),
        ("experts", "auto"),
        ("windowed", "auto"),
        ("hybrid", "float32"),
        ("hybrid", "auto"),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_nor_at_real_layer_sizes(report, device, kind, dtype):
    """Each batch size takes other tiles, and only long pipelines show a race."""
    overrides, large, small = REAL_SIZES[kind]
    name, traffic = large if device == "cuda" else small, REAL_TRAFFIC[device]
    overrides = overrides | {"vocab_size": traffic["vocab_size"]}
    if (device, kind) == ("cpu", "experts"):
        overrides |= {"num_experts": 16, "num_experts_per_tok": 4}
    model = [name, "--load-format", "dummy", "--hf-overrides", json.dumps(overrides)]
    check(report, name, model, device, [dtype], has_experts=kind == "experts", **traffic)
