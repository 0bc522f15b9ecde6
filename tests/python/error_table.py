"""Measures logprob errors against the oracle, and holds them to the promised multiples of transformers' own."""

from dataclasses import dataclass

import torch

from completions import SMALL_CACHE, complete, random_prompts
from program import serve

# For each --dtype: the dtype of the peer, and how many times its RMS error ours may be.
BOUNDS = {
    "float32": ("float32", 2.0),
    "bfloat16": ("bfloat16", 1.25),
    "float16": ("bfloat16", 1.25),
    "auto": ("bfloat16", 1.25),
}
MAXIMUM_BOUND = 4.0
LEAST_POSITIONS = 2000

PROMPT_LENGTHS = [1, 63, 64, 65, 129, 333, 640, 750]  # around the edges of pages and of delta-rule chunks
GENERATED_TOKENS = 256


@dataclass
class Rollout:
    prompt_length: int
    ids: list
    logprobs: torch.Tensor  # of all the ids but the first


def roll_out(folder, vocab_size, device, dtype, step_tokens, prompt_lengths=PROMPT_LENGTHS):
    """Long prompts take several steps of `step_tokens`, which they share with the sequences that are generating."""
    prompts = random_prompts(prompt_lengths, vocab_size)
    flags = ["--device", device, "--dtype", dtype, "--max-num-batched-tokens", step_tokens, "--language-model-only"]
    with serve(folder, *flags, "--max-model-len", max(prompt_lengths) + GENERATED_TOKENS, *SMALL_CACHE) as address:
        choices = complete(address, prompts, GENERATED_TOKENS, temperature=1, seed=1, logprobs=0, prompt_logprobs=0)
    rollouts = []
    for prompt, choice in zip(prompts, choices, strict=True):
        entries = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
        logprobs = [entry[str(token)]["logprob"] for token, entry in entries] + choice["logprobs"]["token_logprobs"]
        rollouts.append(Rollout(len(prompt), prompt + choice["token_ids"], torch.tensor(logprobs).double()))
    return rollouts


def score(model, rollouts):
    return torch.cat([model.score(rollout.ids) for rollout in rollouts])


@dataclass
class Row:
    positions: str
    count: int
    rms: float
    rms_ratio: float
    rms_bound: float
    maximum_ratio: float

    def holds(self):
        return (
            self.count >= LEAST_POSITIONS and self.rms_ratio <= self.rms_bound and self.maximum_ratio <= MAXIMUM_BOUND
        )

    def __str__(self):
        return (
            f"{self.count} {self.positions} positions: RMS {self.rms:.2e} is {self.rms_ratio:.2f} of the peer's "
            f"(bound {self.rms_bound}), maximum {self.maximum_ratio:.2f} (bound {MAXIMUM_BOUND})"
        )


def compare(rollouts, dtype, exact, peer):
    """`exact` and `peer` are the scores of the rollouts."""
    ours = torch.cat([rollout.logprobs for rollout in rollouts])
    in_prompt = torch.cat([torch.arange(1, len(rollout.ids)) < rollout.prompt_length for rollout in rollouts])

    def row(positions, chosen):
        error, peer_error = (ours - exact)[chosen], (peer - exact)[chosen]
        return Row(
            positions,
            count=len(error),
            rms=error.square().mean().sqrt().item(),
            rms_ratio=(error.norm() / peer_error.norm()).item(),
            rms_bound=BOUNDS[dtype][1],
            maximum_ratio=(error.abs().max() / peer_error.abs().max()).item(),
        )

    return [row("prompt", in_prompt), row("generated", ~in_prompt)]
