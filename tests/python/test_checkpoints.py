"""Real models' configs and tensor listings, and what a user is told about files that cannot be loaded."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from completions import complete, random_prompts
from large_checkpoints import write_shards
from loading import load, refusal
from program import run, serve
from real_shapes import GEMMA3_27B, MODELS, released_listing, shapes_of
from stored_formats import BLOCK_FP8, as_fp8
from tiny_models import TINY_MODELS

OFFLINE = {"HF_HUB_OFFLINE": "1"}
NO_MEMORY = ["--gpu-memory-utilization", "0.0001"]
NARROW = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 32, "vocab_size": 1000, "head_dim": 32}


def write_sparse_model(folder, model, tensors):
    """The model's real layout with every weight zero, which takes no room on the disk."""
    shutil.copyfile(MODELS / model / "config.json", folder / "config.json")
    write_shards(folder, tensors, lambda file, _names, size: file.truncate(file.tell() + size), shards=2)
    return folder


def inspect(model, *flags):
    result = run("inspect", model, "--device", "cpu", "--json", *flags, env=OFFLINE)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("qwen3"), tmp_path / "my model")


def logprobs_of(model, *flags):
    with serve(model, "--device", "cpu", "--max-model-len", 64, "--max-num-seqs", 1, *flags, env=OFFLINE) as address:
        [choice] = complete(address, [[5, 6, 7, 8]], 4, temperature=0, logprobs=1)
    return choice["logprobs"]["token_logprobs"]


@pytest.mark.shared
@pytest.mark.parametrize("model", ["Qwen3-0.6B", "Qwen3.5-0.8B"])
def test_a_real_listing_loads(model, tmp_path):
    load(write_sparse_model(tmp_path, model, released_listing(model)))


@pytest.mark.shared
@pytest.mark.parametrize(
    ("model", "billions"),
    [
        ("Qwen3.5-4B", 4.2),
        ("Qwen3.5-35B-A3B", 34.7),
        ("Qwen3-32B-FP8", 32.8),
        ("Qwen3-30B-A3B-Instruct-2507-FP8", 30.5),
    ],
)
def test_a_large_listing_resolves_and_equals_the_built_in_shape(model, billions, tmp_path):
    found = inspect(write_sparse_model(tmp_path, model, released_listing(model)))
    assert round(found["parameters"] / 1e9, 1) == billions
    assert found["memory"]["weights"] < 1.1 * sum(row["stored_bytes"] for row in found["matrices"])
    assert inspect(f"Qwen/{model}", "--load-format", "dummy")["matrices"] == found["matrices"]


@pytest.mark.shared
def test_gemmas_multimodal_listing_resolves(tmp_path):
    tensors = {f"language_model.{name}": ("BF16", shape) for name, shape in shapes_of(GEMMA3_27B).items()}
    tensors["multi_modal_projector.mm_soft_emb_norm.weight"] = "BF16", [1152]
    assert round(inspect(write_sparse_model(tmp_path, "gemma-3-27b-it", tensors))["parameters"] / 1e9, 1) == 27.0


@pytest.mark.shared
def test_a_missing_tensor_is_found_before_memory_runs_out(tmp_path):
    tensors = released_listing("Qwen3.5-4B")
    assert "too little memory" in refusal(write_sparse_model(tmp_path, "Qwen3.5-4B", tensors), *NO_MEMORY)
    for name in ["layers.31.mlp.down_proj.weight", "norm.weight"]:
        fewer = {key: value for key, value in tensors.items() if key != f"model.language_model.{name}"}
        assert f"no tensor {name}" in refusal(write_sparse_model(tmp_path, "Qwen3.5-4B", fewer), *NO_MEMORY)


@pytest.mark.shared
def test_every_real_config_is_read_or_clearly_refused():
    """Each model is cut to one narrow group of layers."""
    loaded = 0
    for file in MODELS.glob("*/config.json"):
        arguments = [
            file.parent,
            "--load-format",
            "dummy",
            "--hf-overrides",
            json.dumps(NARROW | {"num_hidden_layers": 6}),
        ]
        if "-VL-" in file.parent.name:
            assert "qwen3_vl" in refusal(*arguments)
        else:
            load(*arguments)
            loaded += 1
    assert loaded >= 12


@pytest.mark.parametrize(
    "model", ["Qwen/Qwen3.5-4B", "Qwen/Qwen3-32B-FP8", "meta-llama/Llama-3.1-8B", "google/gemma-3-27b-it:Q5_K_M"]
)
def test_dummy_weights_stay_sane_at_full_depth(model):
    logprobs = logprobs_of(model, "--load-format", "dummy", "--hf-overrides", json.dumps(NARROW))
    # Neither the uniform logits of dead activations nor the certainty of exploded ones.
    assert all(-math.log(1000) + 1 < logprob < -0.5 for logprob in logprobs), logprobs


@pytest.mark.parametrize("model", ["Qwen/Qwen3-30B-A3B:Q4_K_M", "Qwen/Qwen3.5-35B-A3B-FP8"])
def test_dummy_routing_is_near_uniform_in_every_layer(model):
    """Or a benchmark would read fewer experts than a real model does."""
    overrides = json.dumps(
        NARROW | {"num_experts": 32, "num_attention_heads": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    )
    flags = ["--load-format", "dummy", "--hf-overrides", overrides, "--max-model-len", 512, "--max-num-seqs", 1]
    with serve(model, "--device", "cpu", *flags, env=OFFLINE) as address:
        [choice] = complete(address, random_prompts([400], 1000), 1, return_routed_experts=True)
    for layer in torch.tensor(choice["routed_experts"]).unbind(1):
        counts = layer.flatten().bincount(minlength=32).float()
        assert counts.std() < 0.3 * counts.mean()


def test_a_benchmark_counts_only_the_experts_that_a_step_reads(tiny_model):
    flags = ["--device", "cpu", "--decode", "1,8", "--context", 4, "--decode-tokens", 8, "--repeats", 1, "--json"]
    alone, batched = json.loads(run("bench", tiny_model("qwen3_moe"), *flags).stdout)["results"]
    assert alone["share_of_experts"] == pytest.approx(3 / 7)
    assert 0.7 < batched["share_of_experts"] <= 1


def test_inspect_tells_a_model_that_does_not_fit_from_one_that_does(folder):
    fitting = inspect(folder, "--max-num-seqs", 1)
    assert (fitting["problem"], fitting["max_model_len"]) == (None, 1024)
    halved = (
        inspect(folder, "--kv-cache-dtype", "fp8")["memory"]["cache_per_token"] / fitting["memory"]["cache_per_token"]
    )
    assert 0.5 <= halved < 0.55
    result = run("inspect", "google/gemma-3-27b-it:Q5_K_M", "--device", "cpu", *NO_MEMORY, env=OFFLINE)
    assert result.returncode == 0
    for text in ["gemma3", "52 windowed", "Q5_K", "Q6_K", "too little memory"]:
        assert text in result.stdout


@pytest.fixture
def fp8_folder(tmp_path):
    return as_fp8(TINY_MODELS["qwen3_moe"], tmp_path).folder


def test_block_fp8_with_a_bf16_embedding_loads_whatever_the_config_excludes(fp8_folder):
    config = json.loads((fp8_folder / "config.json").read_text())
    results = []
    for excluded in [
        {},
        {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]},
        {"ignored_layers": ["lm_head"]},
    ]:
        (fp8_folder / "config.json").write_text(json.dumps(config | {"quantization_config": BLOCK_FP8 | excluded}))
        results.append(logprobs_of(fp8_folder))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("_scale_inv", lambda _: None, "no layers.0.mlp.experts.0.down_proj.weight_scale_inv or"),
        ("_scale_inv", lambda scales: scales.repeat(3, 1), "does not fit a tensor of"),
        ("_scale_inv", lambda scales: scales * torch.nan, "holds a NaN or an infinity"),
        ("", lambda values: values.bfloat16(), "quantizes a layer's experts alike"),
        ("", lambda values: values.view(torch.int8), 'has the type "I8"'),
    ],
)
def test_bad_fp8_is_named(fp8_folder, part, change, message):
    file = fp8_folder / "model.safetensors"
    tensors = load_file(file)
    name = f"model.layers.0.mlp.experts.0.down_proj.weight{part}"
    tensors[name] = change(tensors[name])
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, file)
    assert message in refusal(fp8_folder)


def test_a_config_saved_on_windows_gives_the_same_result(folder):
    expected = logprobs_of(folder)
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert logprobs_of(folder) == expected


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "model.safetensors is cut short"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "run `git lfs pull`"),
        ("model.safetensors", None, "has no model.safetensors or model.safetensors.index.json"),
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON"),
        ("config.json", lambda data: data.replace(b'"qwen3"', b'"mamba"'), "mamba"),
        ("config.json", lambda data: data.replace(b": 200", b": 201"), "but config.json calls for [201, 136]"),
        ("generation_config.json", lambda _: b'{"top_p": 95}', "top_p must be a number from 0 to 1, not 95"),
    ],
)
def test_a_bad_file_is_named(folder, name, change, message):
    file = folder / name
    if change:
        file.write_bytes(change(file.read_bytes()))
    else:
        file.unlink()
    assert message in refusal(folder)


def test_a_broken_link_is_named(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to("../blobs/gone")
    assert f"cannot read {folder}/model.safetensors" in refusal(folder)


def test_a_bad_name_is_explained(folder):
    for name in [f"{folder}s", "./models/qwen", "models/qwen/3", "Qwen/Qwen3 0.6B"]:
        assert f'there is no folder "{name}"' in refusal(name, env=OFFLINE)
    assert "or the folder that holds config.json" in refusal(folder / "model.safetensors", env=OFFLINE)
