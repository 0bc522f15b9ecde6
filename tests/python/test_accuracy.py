"""What the matrix leaves out: the FP8 cache, rope overrides, windows, extreme values, and the table's own teeth."""

import json
import shutil
from dataclasses import replace

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

from completions import SMALL_CACHE, call, complete, random_prompts
from error_table import Checkpoint, Judge, as_rollout, roll_out
from oracle import Transformers, text_config
from program import DEVICES, serve
from random_models import save_random_model
from tiny_models import TINY_MODELS, VOCAB_SIZE, changed

FLOAT32 = ["--dtype", "float32", *SMALL_CACHE]
CLOSE = 2e-4  # for logprobs in float32; a wrong key or position moves them a thousand times as far
SCALINGS = [
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 400},
    {
        "rope_type": "llama3",
        "factor": 3.0,
        "original_max_position_embeddings": 64,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    },
]


def plain(folder):
    return Checkpoint(folder, folder)


def edited(folder, destination, edit):
    """A copy of a one-file model, with each tensor replaced by edit(name, tensor)."""
    file = shutil.copytree(folder, destination / "edited") / "model.safetensors"
    save_file({name: edit(name, tensor) for name, tensor in load_file(file).items()}, file)
    return file.parent


def scored(address, prompt, max_tokens=1):
    [choice] = complete(address, [prompt], max_tokens, temperature=1000, seed=1, logprobs=0, prompt_logprobs=0)
    return as_rollout(prompt, choice)


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_weights_meet_the_table(tiny_model, report, device):
    """Here the peer has no error from rounding the weights, as it has in the matrix."""
    checkpoint = plain(tiny_model("qwen3_yarn"))
    rollouts = {dtype: roll_out(checkpoint, device, dtype) for dtype in ("float32", "auto")}
    Judge(checkpoint).check(rollouts, report, f"{device} qwen3_yarn BF16")


def test_the_table_catches_a_16_bit_cache_and_a_wrong_expert(tiny_model):
    checkpoint = plain(tiny_model("qwen3_moe"))
    judge, rollouts = Judge(checkpoint), roll_out(checkpoint, "cpu", "bfloat16")
    first = rollouts[0].sequence
    routing = (tuple(experts[::-1] for experts in first.routing[0]), *first.routing[1:])
    with pytest.raises(AssertionError, match="near-tie"):
        judge.compare([replace(rollouts[0], sequence=replace(first, routing=routing))], "bfloat16")

    checkpoint = plain(tiny_model("qwen3_yarn"))
    rows = Judge(checkpoint).compare(roll_out(checkpoint, "cpu", "bfloat16"), "float32")
    assert not any(row.holds() for row in rows)


@pytest.mark.parametrize(("name", "dtype"), [("qwen3", "auto"), ("gemma3", "float16"), ("qwen3_5", "float32")])
@pytest.mark.parametrize("device", DEVICES)
def test_an_fp8_cache_costs_what_its_rounding_costs_the_oracle(tiny_model, report, device, name, dtype):
    checkpoint = plain(tiny_model(name))
    rows = Judge(checkpoint).compare(roll_out(checkpoint, device, dtype, "--kv-cache-dtype", "fp8"), "FP8 cache")
    report(f"{device} {name} {dtype}: {'; '.join(map(str, rows))}")
    assert all(row.holds() and row.rms_ratio > 0.75 for row in rows), "\n".join(map(str, rows))


@pytest.mark.parametrize("device", DEVICES)
def test_gemma_passes_the_range_of_float16_in_float16(tiny_model, tmp_path, report, device):
    """Residuals, cached values and the inputs of two matmuls are all far above 65,504."""
    large = (
        "post_attention_layernorm",
        "post_feedforward_layernorm",
        "up_proj",
        "language_model.model.layers.1.self_attn.v_proj",
    )
    folder = edited(
        tiny_model("gemma3"), tmp_path, lambda name, x: x * 2**17 if any(part in name for part in large) else x
    )
    hidden = Transformers(folder, "float32").model(torch.tensor([[5, 6]]), output_hidden_states=True).hidden_states
    assert hidden[1].abs().median() > 65504
    checkpoint = plain(folder)
    Judge(checkpoint).check(
        {"float16": roll_out(checkpoint, device, "float16")}, report, f"{device} gemma3, large values"
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_logit_is_an_error_and_no_token(tiny_model, tmp_path, device):
    folder = edited(
        tiny_model("qwen3_moe"), tmp_path, lambda name, x: x * torch.nan if "0.input_layernorm" in name else x
    )
    with serve(folder, "--device", device, "--dtype", "float16", *SMALL_CACHE) as address:
        body = {"prompt": [5, 6, 7], "max_tokens": 4, "temperature": 0}
        response = httpx.post(f"{address}/v1/completions", json=body, trust_env=False)
    assert response.status_code == 500
    assert "not a number" in response.json()["error"]["message"]


@pytest.mark.parametrize("device", DEVICES)
def test_gemma_around_its_window_by_prefill_decode_and_cache_hit(tiny_model, device):
    folder = tiny_model("gemma3")
    window, oracle = text_config(folder)["sliding_window"], Transformers(folder, "float64")
    with serve(folder, "--device", device, *FLOAT32) as address:
        decoded = scored(address, [5], 3 * window + 1)
        assert decoded.logprobs == pytest.approx(oracle.score(decoded.sequence.ids), abs=CLOSE)
        for prompt in random_prompts([window - 1, window, window + 1, 3 * window], VOCAB_SIZE):
            expected = oracle.distributions(prompt)[-1].topk(5).values.tolist()
            for is_cached in (False, True):
                reply = call(
                    address, "/v1/completions", {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 5}
                )
                assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] > len(prompt) - 64) == is_cached
                [top] = reply["choices"][0]["logprobs"]["top_logprobs"]
                assert sorted(top.values(), reverse=True) == pytest.approx(expected, abs=CLOSE)


def assert_rope_override_is_the_oracles(folder, scaling, *flags):
    """Returns the server's limit on a request's tokens."""
    saved = text_config(folder)["rope_parameters"]
    kept = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
    rope = {key: value for key, value in saved.get("full_attention", saved).items() if key in kept} | scaling
    rope = saved | {"full_attention": rope} if "full_attention" in saved else rope
    with serve(folder, "--device", "cpu", "--hf-overrides", json.dumps({"rope_scaling": scaling}), *flags) as address:
        rollout = scored(address, *random_prompts([100], VOCAB_SIZE))
        limit = call(address, "/server_info")["max_model_len"]
    expected = Transformers(folder, "float64", overrides={"rope_parameters": rope}).score(rollout.sequence.ids)
    assert rollout.logprobs == pytest.approx(expected, abs=CLOSE)
    return limit


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
@pytest.mark.parametrize("name", [name for name in TINY_MODELS if name != "qwen3_yarn"])
def test_every_family_takes_every_rope_scaling(tiny_model, name, scaling):
    assert_rope_override_is_the_oracles(tiny_model(name), scaling, *FLOAT32)


def test_yarn_by_4_over_32768_reaches_131072(tmp_path):
    folder = save_random_model(changed(TINY_MODELS["qwen3"], max_position_embeddings=40960, head_dim=32), tmp_path)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert assert_rope_override_is_the_oracles(folder, yarn, "--dtype", "float32", "--max-num-seqs", 1) == 131072


@pytest.mark.parametrize("device", DEVICES)
def test_alternatives_ranks_and_greedy_picks_are_the_oracles(tiny_model, device):
    folder = tiny_model("qwen3_5")
    [prompt] = random_prompts([70], VOCAB_SIZE)
    with serve(folder, "--device", device, *FLOAT32) as address:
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
