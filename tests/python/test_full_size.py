"""Released models at their full size, with random weights. Each test has a twin that a CPU runs in seconds.

On a GPU they take 70 GB of its memory and 35 GB of disk, so they must not run beside other tests.
"""

import copy
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from transformers import AutoConfig

from completions import call, complete, random_prompts
from error_table import DTYPES, PROMPT_LENGTHS, Checkpoint, Judge, as_rollout, roll_out
from large_checkpoints import write_fp8, write_q5_k_m
from oracle import short_name, text_config
from program import DEVICES, serve
from random_models import save_random_model
from real_shapes import (
    GEMMA3_27B,
    MODELS,
    QWEN3_5_4B,
    QWEN3_30B_FP8,
    QWEN3_32B_FP8,
    fp8_listing,
    released_listing,
    shapes_of,
)
from tiny_models import Recipe, qwen3_5_config

# For each model: its config, its writer, and how many layers the oracle checks. Gemma's sixth is its first global one.
LARGE_MODELS = {
    "Qwen3-32B-FP8": (QWEN3_32B_FP8, write_fp8, 2),
    "Qwen3-30B-A3B-Instruct-2507-FP8": (QWEN3_30B_FP8, write_fp8, 2),
    "gemma-3-27b-it": (GEMMA3_27B, write_q5_k_m, 6),
}
FEW_PROMPTS = [1, 65, 640, 1300]  # the last is past Gemma's window
# For the twins. The heads keep their sizes, for which the kernels are tuned.
CUT_DOWN = {
    "vocab_size": 1024,
    "eos_token_id": 2,
    "num_hidden_layers": 8,
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_experts": 12,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "sliding_window": 200,
}


def sized_for(device, config):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("the oracle needs a build of torch with CUDA")
    return (
        config
        if device == "cuda"
        else config | {key: CUT_DOWN[key] for key in CUT_DOWN if key in config | {"vocab_size": 0}}
    )


@pytest.mark.shared
@pytest.mark.parametrize("model", [*LARGE_MODELS, "Qwen3.5-4B"])
def test_the_config_is_the_released_one(model):
    def completed(config):
        keys = AutoConfig.for_model(**copy.deepcopy(config)).to_dict()
        return keys | {"quantization_config": keys.get("quantization_config", {}).get("weight_block_size")}

    ours = completed(LARGE_MODELS[model][0] if model in LARGE_MODELS else QWEN3_5_4B | {"model_type": "qwen3_5_text"})
    released = completed(text_config(MODELS / model))
    unread = {"architectures", "bos_token_id", "dtype", "max_window_layers", "tie_word_embeddings"}
    assert [key for key in ours if key not in unread and ours[key] != released[key]] == []


@pytest.mark.shared
def test_the_tensors_are_the_released_ones():
    for model in ["Qwen3-32B-FP8", "Qwen3-30B-A3B-Instruct-2507-FP8"]:
        assert fp8_listing(LARGE_MODELS[model][0]) == released_listing(model)
    lines = (MODELS / "gemma-3-27b-it/tensor-names.tsv").read_text().splitlines()
    names = [short_name(line.split("\t")[0]) for line in lines if line.startswith("language_model")]
    assert set(map(short_name, shapes_of(GEMMA3_27B))) == {
        name.replace(".N.", f".{i}.") for name in names for i in range(62)
    }


def for_each_dtype(function, at_once):
    with ThreadPoolExecutor(at_once) as threads:
        return dict(zip(DTYPES, threads.map(function, DTYPES), strict=True))


def serve_whole(checkpoint, device, dtype, stored_bytes):
    """Returns the logprobs of a prompt."""
    [prompt] = random_prompts([300], text_config(checkpoint.folder)["vocab_size"])
    flags = ["--device", device, "--dtype", dtype, "--max-total-tokens", 512, "--max-num-seqs", 2]
    with serve(checkpoint.path, *flags, "--max-num-batched-tokens", 256) as address:
        [choice] = complete(address, [prompt], 8, temperature=0, logprobs=0, prompt_logprobs=0)
        assert call(address, "/server_info")["weight_bytes"] < 1.1 * stored_bytes
    logprobs = as_rollout(prompt, choice).logprobs
    assert logprobs.isfinite().all()
    return logprobs[: len(prompt) - 1]


@pytest.mark.parametrize("model", LARGE_MODELS)
@pytest.mark.parametrize("device", DEVICES)
def test_a_large_model_serves_in_every_dtype_and_its_first_layers_meet_the_table(report, device, model):
    config, write, layers = LARGE_MODELS[model]
    config = sized_for(device, config)
    label = f"{device} {model}{'' if device == 'cuda' else ' cut down'}"

    @contextmanager
    def timed(phase):
        start = time.monotonic()
        yield
        report(f"{label}: {phase} took {time.monotonic() - start:.1f} s")

    with TemporaryDirectory() as path:  # tmp_path would keep the weights of a failed run
        with timed("writing"):
            checkpoint = write(config, Path(path), device)
        stored_bytes = sum(file.stat().st_size for file in Path(path).iterdir())
        with timed("serving it whole"):
            whole = for_each_dtype(lambda dtype: serve_whole(checkpoint, device, dtype, stored_bytes), at_once=2)
        with timed("serving its first layers"):
            cut = replace(checkpoint, overrides={"num_hidden_layers": layers})
            rollouts = for_each_dtype(
                lambda dtype: roll_out(cut, device, dtype, step_tokens=1024, prompt_lengths=FEW_PROMPTS), at_once=4
            )
        with timed("the oracle"):
            Judge(cut, device).check(rollouts, report, f"{label}, {layers} layers,")

    # No oracle fits the whole model. Unrelated logprobs would be 1.4 deviations from float32's; half that passes.
    distances = {
        dtype: ((whole[dtype] - whole["float32"]).std() / whole["float32"].std()).item() for dtype in DTYPES[1:]
    }
    report(
        f"{label}, whole, distance from float32: " + ", ".join(f"{key} {value:.3f}" for key, value in distances.items())
    )
    assert all(distance < 0.7 for distance in distances.values()), distances


@pytest.mark.parametrize("device", DEVICES)
def test_qwen3_5_4b_meets_the_table(report, device):
    shape = sized_for(device, QWEN3_5_4B) | ({} if device == "cuda" else {"num_hidden_layers": 4, "hidden_size": 128})
    recipe = Recipe(qwen3_5_config(tied=True, **shape), stored_as="bfloat16", shard_size="5GB")
    with TemporaryDirectory() as path:
        folder = save_random_model(recipe, Path(path), device)
        checkpoint = Checkpoint(folder, folder)
        judge = Judge(checkpoint, device)
        judge.unload()
        lengths = [*PROMPT_LENGTHS, 2100] if device == "cuda" else PROMPT_LENGTHS
        rollouts = {
            dtype: roll_out(checkpoint, device, dtype, step_tokens=1024, prompt_lengths=lengths) for dtype in DTYPES[:2]
        }
        judge.check(rollouts, report, f"{device} Qwen3.5-4B{'' if device == 'cuda' else ' cut down'}")
