"""Tiny random models of each family against the float64 oracle."""

import pytest

from completions import SMALL_CACHE, complete, random_prompts
from error_table import BOUNDS, compare, roll_out, score
from oracle import Transformers
from program import DEVICES, serve
from tiny_models import TINY_MODELS, VOCAB_SIZE

CASES = [(name, dtype) for name in TINY_MODELS for dtype in ("float32", "bfloat16")]
CASES += [("qwen3_5", "float16"), ("qwen3_5", "auto")]


@pytest.mark.parametrize(("name", "dtype"), CASES)
@pytest.mark.parametrize("device", DEVICES)
def test_logprobs_meet_the_error_table(tiny_model, report, device, name, dtype):
    folder = tiny_model(name)
    rollouts = roll_out(folder, VOCAB_SIZE, device, dtype, step_tokens=200)
    exact = score(Transformers(folder, "float64"), rollouts)
    peer = score(Transformers(folder, BOUNDS[dtype][0]), rollouts)
    rows = compare(rollouts, dtype, exact, peer)
    for row in rows:
        report(f"{device} {name} {dtype}, {row}")
    assert all(row.holds() for row in rows), "\n".join(map(str, rows))


def test_a_16_bit_cache_misses_the_bound_for_float32(tiny_model):
    folder = tiny_model("qwen3_5")
    rollouts = roll_out(folder, VOCAB_SIZE, "cpu", "bfloat16", step_tokens=200)
    exact, peer = (score(Transformers(folder, dtype), rollouts) for dtype in ("float64", "float32"))
    assert not any(row.holds() for row in compare(rollouts, "float32", exact, peer))


@pytest.mark.parametrize("device", DEVICES)
def test_alternatives_ranks_and_greedy_picks_are_the_oracles(tiny_model, device):
    folder = tiny_model("qwen3_5")
    [prompt] = random_prompts([70], VOCAB_SIZE)
    with serve(folder, "--device", device, "--dtype", "float32", "--language-model-only", *SMALL_CACHE) as address:
        [choice] = complete(address, [prompt], 30, temperature=0, logprobs=5, prompt_logprobs=5)
    rows = Transformers(folder, "float64").distributions(prompt + choice["token_ids"][:-1])
    prompt_rows, generated_rows = rows[: len(prompt) - 1], rows[len(prompt) - 1 :]

    tie = 1e-4  # tokens this close may come in either order
    for token, entry, row in zip(prompt[1:], choice["prompt_logprobs"][1:], prompt_rows, strict=True):
        assert set(map(int, entry)) == {token, *row.topk(5).indices.tolist()}
        for key, alternative in entry.items():
            exact = row[int(key)].item()
            assert alternative["logprob"] == pytest.approx(exact, abs=tie)
            assert (row > exact + tie).sum() < alternative["rank"] <= (row > exact - tie).sum()

    assert choice["token_ids"] == generated_rows.argmax(-1).tolist()
    for entry, row in zip(choice["logprobs"]["top_logprobs"], generated_rows, strict=True):
        assert sorted(entry.values(), reverse=True) == pytest.approx(row.topk(5).values.tolist(), abs=tie)
