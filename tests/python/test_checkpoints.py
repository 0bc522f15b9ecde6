"""Real models' configs and tensor listings, and what a user is told about files that cannot be loaded."""

import json
import math
import re
import shutil
import struct

import pytest

from completions import complete
from loading import load, refusal
from program import SHARED, serve

MODELS = SHARED / "models"
OFFLINE = {"HF_HUB_OFFLINE": "1"}
SHARDS = {
    "Qwen3-0.6B": ["model.safetensors"],
    "Qwen3.5-0.8B": ["model.safetensors-00001-of-00001.safetensors"],
    "Qwen3.5-4B": [f"model.safetensors-0000{n}-of-00002.safetensors" for n in (1, 2)],
}
NO_MEMORY = ["--gpu-memory-utilization", "0.0001"]


def listed_tensors(model):
    """Expands tensors.tsv to {name: (dtype, shape)}."""
    config = json.loads((MODELS / model / "config.json").read_text())
    layers = range(config.get("text_config", config)["num_hidden_layers"])
    groups = {"lin": [i for i in layers if i % 4 != 3], "full": [i for i in layers if i % 4 == 3]}
    text = (MODELS / model / "tensors.tsv").read_text()
    tensors = {}
    for pattern, shape, dtype in re.findall(r"^([^#\t]+)\t\d+\t(.+)\t(\w+)$", text, re.MULTILINE):
        names = [pattern]
        if group := re.search(r"\{(\w+)(?:\.\.(\d+))?\}", pattern):
            indices = groups.get(group[1]) or range(int(group[1]), int(group[2]) + 1)
            names = [pattern.replace(group[0], str(index)) for index in indices]
        tensors |= dict.fromkeys(names, (dtype, json.loads(shape)))
    assert f"# {len(tensors)} tensors" in text
    return tensors


def write_sparse_file(path, tensors):
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + math.prod(shape) * {"BF16": 2, "F32": 4}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def write_sparse_model(folder, model, tensors):
    """The model's real layout with every weight zero, which takes no room on the disk."""
    shutil.copyfile(MODELS / model / "config.json", folder / "config.json")
    shards = SHARDS[model]
    shard_of = {name: shards[i % len(shards)] for i, name in enumerate(tensors)}
    for shard in shards:
        write_sparse_file(folder / shard, {name: tensors[name] for name in tensors if shard_of[name] == shard})
    if shards != ["model.safetensors"]:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return folder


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
    load(write_sparse_model(tmp_path, model, listed_tensors(model)))


@pytest.mark.shared
def test_the_4b_listing_resolves_before_memory_runs_out(tmp_path):
    tensors = listed_tensors("Qwen3.5-4B")
    assert "too little memory" in refusal(write_sparse_model(tmp_path, "Qwen3.5-4B", tensors), *NO_MEMORY)
    for name in ["layers.31.mlp.down_proj.weight", "norm.weight"]:
        fewer = {key: value for key, value in tensors.items() if key != f"model.language_model.{name}"}
        assert f"no tensor {name}" in refusal(write_sparse_model(tmp_path, "Qwen3.5-4B", fewer), *NO_MEMORY)


@pytest.mark.shared
def test_every_real_config_is_read_or_clearly_refused():
    """Each model is cut to one narrow group of layers."""
    small = json.dumps({"num_hidden_layers": 4, "hidden_size": 448, "intermediate_size": 64, "vocab_size": 512})
    loaded = 0
    for file in MODELS.glob("*/config.json"):
        config = json.loads(file.read_text())
        arguments = [file.parent, "--load-format", "dummy", "--hf-overrides", small]
        if config["model_type"] not in {"llama", "qwen2", "qwen3", "qwen3_5"}:
            assert config["model_type"].removesuffix("_text") in refusal(*arguments)
        elif "quantization_config" in config:
            assert "quantized checkpoints" in refusal(*arguments)
        else:
            load(*arguments)
            loaded += 1
    assert loaded >= 6


@pytest.mark.parametrize("model", ["Qwen/Qwen3.5-4B", "Qwen/Qwen3-32B", "meta-llama/Llama-3.1-8B"])
def test_dummy_weights_stay_sane_at_full_depth(model):
    narrow = json.dumps({"hidden_size": 128, "intermediate_size": 512, "vocab_size": 1000, "head_dim": 32})
    logprobs = logprobs_of(model, "--load-format", "dummy", "--hf-overrides", narrow)
    # Neither the uniform logits of dead activations nor the certainty of exploded ones.
    assert all(-math.log(1000) + 1 < logprob < -0.5 for logprob in logprobs), logprobs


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
    assert "is a file; give the folder" in refusal(folder / "model.safetensors", env=OFFLINE)
