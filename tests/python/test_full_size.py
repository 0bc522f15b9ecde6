"""The error table at the full shape of Qwen3.5-4B, with random weights. Takes 50 GB on the GPU and 9 GB on disk."""

import copy
import gc
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from transformers import AutoConfig

from error_table import PROMPT_LENGTHS, compare, roll_out, score
from oracle import Transformers
from program import SHARED
from random_models import save_random_model
from tiny_models import Recipe, qwen3_5_config

QWEN3_5_4B = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "eos_token_id": 248044,
    "num_hidden_layers": 32,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
# What a CPU can do in seconds. The heads keep their sizes, for which the kernels are tuned.
CUT_DOWN = QWEN3_5_4B | {
    "vocab_size": 2048,
    "eos_token_id": 2,
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
DTYPES = ["float32", "bfloat16"]


@pytest.mark.shared
def test_the_shape_is_the_released_one():
    released = json.loads((SHARED / "models/Qwen3.5-4B/config.json").read_text())["text_config"]
    config = AutoConfig.for_model(**qwen3_5_config(tied=True, **copy.deepcopy(QWEN3_5_4B))).text_config.to_dict()
    assert set(QWEN3_5_4B) <= set(released)
    assert [key for key in released if config.get(key) not in (released[key], None)] == []


def release_device_memory():
    gc.collect()
    torch.cuda.empty_cache()


def score_all(folder, dtype, device, rollout_sets):
    """Loads one model at a time, since the oracle alone fills half of the GPU."""
    model = Transformers(folder, dtype, device)
    scores = [score(model, rollouts) for rollouts in rollout_sets]
    del model
    release_device_memory()
    return scores


@pytest.mark.parametrize(
    ("device", "shape"),
    [
        pytest.param("cuda", QWEN3_5_4B, marks=pytest.mark.gpu, id="cuda"),
        pytest.param("cpu", CUT_DOWN, id="cpu-cut-down"),
    ],
)
def test_logprobs_meet_the_error_table(report, device, shape):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("the oracle needs a build of torch with CUDA")
    recipe = Recipe(qwen3_5_config(tied=True, **shape), stored_as="bfloat16", shard_size="5GB")
    with TemporaryDirectory() as path:  # tmp_path would keep the weights of a failed run
        folder = save_random_model(recipe, Path(path), device)
        release_device_memory()
        lengths = [*PROMPT_LENGTHS, 2100]
        rollout_sets = [roll_out(folder, shape["vocab_size"], device, dtype, 1024, lengths) for dtype in DTYPES]
        exact_sets = score_all(folder, "float64", device, rollout_sets)
        rows = []
        for dtype, rollouts, exact in zip(DTYPES, rollout_sets, exact_sets, strict=True):
            [peer] = score_all(folder, dtype, device, [rollouts])
            for row in compare(rollouts, dtype, exact, peer):
                report(f"{device} Qwen3.5-4B{'' if shape is QWEN3_5_4B else ' cut down'} {dtype}, {row}")
                rows.append(row)
    assert all(row.holds() for row in rows), "\n".join(map(str, rows))
