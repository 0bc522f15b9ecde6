"""Measures logprob errors against the oracle, and holds them to the promised multiples of a peer's."""

import gc
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from completions import SMALL_CACHE, complete, random_prompts
from oracle import Transformers, picked, text_config
from program import serve
from roundings import Rounding, as_dynamic_fp8, as_fp8_cache, as_in_llama_cpp

DTYPES = ["float32", "bfloat16", "float16", "auto"]
# For each peer, the dtype of transformers that plays it, and how many times its RMS error ours may be.
PEERS = {
    "float32": ("float32", 2.0),
    "bfloat16": ("bfloat16", 1.25),
    "dynamic FP8": ("bfloat16", 1.25),
    "llama.cpp": ("float32", 1.25),
    "FP8 cache": ("float32", 1.25),
}
MAXIMUM_BOUND = 4.0
LEAST_POSITIONS = 2000

PROMPT_LENGTHS = [1, 63, 64, 65, 129, 333, 640, 750]  # around the edges of pages and of delta-rule chunks
GENERATED_TOKENS = 2048  # by all the prompts together
# So high that the seed all but decides the tokens: each dtype generates the same, and the oracle scores them once.
TEMPERATURE = 1000


@dataclass
class Checkpoint:
    path: Path  # what isobit loads
    folder: Path  # has its config.json
    weights: Mapping | None = None  # the stored values by short name, unless the folder holds them plainly
    type_of: Callable = lambda _name: None  # a quantized matrix's type, by short name
    auto_peer: str = "bfloat16"
    overrides: dict | None = None  # of the config

    def peer_for(self, dtype):
        return {"float32": "float32", "auto": self.auto_peer}.get(dtype, "bfloat16")


@dataclass(frozen=True)
class Sequence:
    ids: tuple
    routing: tuple  # the chosen experts as [token][layer][top_k]; empty for a dense model


@dataclass
class Rollout:
    prompt_length: int
    sequence: Sequence
    logprobs: torch.Tensor  # of all the ids but the first


def as_rollout(prompt, choice):
    entries = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    logprobs = [entry[str(token)]["logprob"] for token, entry in entries] + choice["logprobs"]["token_logprobs"]
    routing = tuple(tuple(map(tuple, layers)) for layers in choice.get("routed_experts") or ())
    return Rollout(len(prompt), Sequence((*prompt, *choice["token_ids"]), routing), torch.tensor(logprobs).double())


def roll_out(checkpoint, device, dtype, *flags, step_tokens=200, prompt_lengths=PROMPT_LENGTHS):
    """Long prompts take several steps of `step_tokens`, which they share with the sequences that are generating."""
    config = text_config(checkpoint.folder)
    prompts = random_prompts(prompt_lengths, config["vocab_size"])
    max_tokens = GENERATED_TOKENS // len(prompts)
    flags += ("--device", device, "--dtype", dtype, "--max-num-batched-tokens", step_tokens, *SMALL_CACHE)
    flags += ("--max-model-len", max(prompt_lengths) + max_tokens, "--generation-config", "vllm")
    flags += ("--hf-overrides", json.dumps(checkpoint.overrides or {}))
    fields = {"temperature": TEMPERATURE, "seed": 1, "logprobs": 0, "prompt_logprobs": 0}
    with serve(checkpoint.path, *flags) as address:
        choices = complete(
            address, prompts, max_tokens, return_routed_experts="num_experts_per_tok" in config, **fields
        )
    return [as_rollout(prompt, choice) for prompt, choice in zip(prompts, choices, strict=True)]


@dataclass
class Row:
    positions: str
    count: int
    rms: float
    peer: str
    rms_ratio: float
    maximum_ratio: float

    def holds(self):
        bound = PEERS[self.peer][1]
        return self.count >= LEAST_POSITIONS and self.rms_ratio <= bound and self.maximum_ratio <= MAXIMUM_BOUND

    def __str__(self):
        return (
            f"{self.positions} {self.rms:.1e} = {self.rms_ratio:.2f} x {self.peer} (maximum {self.maximum_ratio:.2f})"
        )


class Judge:
    """Scores rollouts with the oracle and the peers, on our routing. It keeps one model at a time, and every score."""

    def __init__(self, checkpoint, device="cpu"):
        self.checkpoint, self.device = checkpoint, device
        self.loaded = {}
        self.scores = {}

    def model(self, name):
        if name not in self.loaded:
            self.unload()
            checkpoint, type_of = self.checkpoint, self.checkpoint.type_of
            dtype = "float64" if name == "oracle" else PEERS[name][0]
            model = self.loaded[name] = Transformers(
                checkpoint.folder, dtype, self.device, checkpoint.weights, checkpoint.overrides
            )
            if name == "dynamic FP8":
                model.rounding = Rounding(model, lambda matrix: type_of(matrix) and as_dynamic_fp8)
            elif name == "llama.cpp":
                model.rounding = Rounding(
                    model, lambda matrix: as_in_llama_cpp(type_of(matrix)), as_in_llama_cpp("F16")
                )
            elif name == "FP8 cache":
                model.rounding = Rounding(model, cache=as_fp8_cache)
        return self.loaded[name]

    def unload(self):
        self.loaded.clear()
        if self.device == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def score(self, name, rollouts):
        """The logprobs of the rollouts' tokens, and the routers' logits, if any."""
        for sequence in (rollout.sequence for rollout in rollouts):
            if (name, sequence) not in self.scores:
                routing = torch.tensor(sequence.routing) if sequence.routing else None
                rows, router_logits = self.model(name).run(sequence.ids[:-1], routing)
                self.scores[name, sequence] = picked(rows, sequence.ids[1:]), router_logits
        logprobs, router_logits = zip(*(self.scores[name, rollout.sequence] for rollout in rollouts), strict=True)
        return torch.cat(logprobs), None if router_logits[0] is None else torch.cat(router_logits)

    def compare(self, rollouts, peer):
        exact, exact_routers = self.score("oracle", rollouts)
        theirs, their_routers = self.score(peer, rollouts)
        if exact_routers is not None:
            check_routing(rollouts, exact_routers, tie=MAXIMUM_BOUND * (their_routers - exact_routers).abs().max())
        ours = torch.cat([rollout.logprobs for rollout in rollouts])
        in_prompt = torch.cat([torch.arange(1, len(one.sequence.ids)) < one.prompt_length for one in rollouts])

        def row(positions, chosen):
            error, peer_error = (ours - exact)[chosen], (theirs - exact)[chosen]
            return Row(
                positions,
                count=len(error),
                rms=error.square().mean().sqrt().item(),
                peer=peer,
                rms_ratio=(error.norm() / peer_error.norm()).item(),
                maximum_ratio=(error.abs().max() / peer_error.abs().max()).item(),
            )

        return [row("prompt", in_prompt), row("generated", ~in_prompt)]

    def check(self, rollouts_by_dtype, report, label):
        """Asserts the error table in each dtype."""
        for rollouts in rollouts_by_dtype.values():
            self.score("oracle", rollouts)
        misses = []
        for dtype, rollouts in rollouts_by_dtype.items():
            rows = self.compare(rollouts, self.checkpoint.peer_for(dtype))
            line = f"{label} {dtype}: {'; '.join(map(str, rows))}"
            report(line)
            if not all(row.holds() for row in rows):
                misses.append(line)
        self.unload()
        assert not misses, "\n".join(misses)


def check_routing(rollouts, logits, tie):
    """Our experts are the oracle's own, in its order, but for those whose logits are within `tie`."""
    chosen = torch.cat([torch.tensor(rollout.sequence.routing) for rollout in rollouts])
    assert (chosen.sort().values.diff() > 0).all(), "an expert was chosen twice"
    shortfall = (logits.topk(chosen.shape[-1]).values - logits.gather(-1, chosen)).abs().max()
    assert shortfall <= tie, f"an expert's logit is {shortfall:.2g} from the best choice's, and a near-tie is {tie:.2g}"
