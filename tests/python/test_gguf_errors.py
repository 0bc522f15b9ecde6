"""A bad GGUF file gives one error, which names the file and the cause."""

import random
import struct

import numpy as np
import pytest

from gguf_models import saved_model
from gguf_writer import convert, save_gguf
from loading import BRIEFLY, load, refusal
from program import run

FLOATS = "F32", np.ones(256, np.float32)


@pytest.fixture(scope="module")
def contents():
    return convert(saved_model("llama"), "Q4_K_M")[0]


@pytest.fixture
def file(contents, tmp_path):
    save_gguf(tmp_path / "model.gguf", *contents)
    return tmp_path / "model.gguf"


def assert_refused(file, cause):
    error = refusal(file)
    assert cause in error
    assert file.name in error


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "falcon"}, 'architecture "falcon" is not supported'),
        ({"general.type": "adapter"}, 'kind "adapter"'),
        ({"general.alignment": 48}, "power of two"),
        ({"split.count": 2}, "must keep their names"),
        ({"llama.block_count": None}, "no llama.block_count"),
        ({"llama.block_count": 3}, "no tensor blk.2.attn_norm.weight"),
        ({"llama.block_count": 2**32 - 1}, "num_hidden_layers must be"),
        ({"llama.block_count": "two"}, "must be a number"),
        ({"llama.attention.head_count": 0}, "num_attention_heads must be"),
        ({"llama.attention.head_count_kv": [2, 2]}, "not a list"),
        ({"llama.feed_forward_length": 768}, "has the shape [512, 256]"),
        ({"llama.rope.freq_base": float("nan")}, "must be finite"),
        ({"llama.rope.dimension_count": 32}, "partial_rotary_factor"),
        ({"llama.rope.scaling.type": "longrope"}, '"longrope" is not supported'),
        ({"llama.expert_count": 8}, "mixture of experts"),
        ({"general.sampling.top_p": 2.0}, "top_p must be"),
        ({"tokenizer.ggml.model": "t5"}, "--tokenizer"),
        ({"tokenizer.ggml.pre": "viking"}, 'pre-tokenizer "viking"'),
        ({"tokenizer.ggml.tokens": [b"\xff"] * 1003}, "UTF-8"),
        ({"tokenizer.ggml.token_type": [1, 1]}, "2 items for 1003 tokens"),
        ({"tokenizer.ggml.merges": ["zzzz y"]}, "not in the vocabulary"),
        ({"tokenizer.ggml.bos_token_id": 5000}, "bos token is not in its vocabulary"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_metadata(contents, tmp_path, changes, cause):
    architecture, keys, tensors = contents
    keys = keys | changes
    save_gguf(tmp_path / "bad.gguf", keys.pop("general.architecture", architecture), keys, tensors)
    assert_refused(tmp_path / "bad.gguf", cause)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("blk.1.attn_v.weight", ("IQ2_XXS", np.zeros((128, 66), np.uint8)), "the type IQ2_XXS, which is not supported"),
        ("blk.0.attn_q.scale", FLOATS, '"blk.0.attn_q.scale" is not supported'),
        ("rope_freqs.weight", FLOATS, "must hold 32 numbers"),
        ("rope_freqs.weight", ("F32", np.zeros(32, np.float32)), "must be positive"),
        ("token_embd.weight", FLOATS, "has the shape [256]"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_bad_tensors(contents, tmp_path, name, tensor, cause):
    architecture, keys, tensors = contents
    save_gguf(tmp_path / "bad.gguf", architecture, keys, tensors | {name: tensor})
    assert_refused(tmp_path / "bad.gguf", cause)


MATRIX = b"blk.1.attn_v.weight"  # its rank, two sizes, type and offset follow


@pytest.mark.parametrize(
    ("after", "skipped", "written", "cause"),
    [
        (b"", 0, b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"", 0, b"<!DOCTYPE html>", "not a GGUF file"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**62), "is the limit"),
        (b"GGUF", 20, struct.pack("<Q", 2**64 - 1), "cut short"),
        (b"general.architecture", 0, struct.pack("<I", 13), "no valid type"),
        (b"tokenizer.ggml.tokens", 4, struct.pack("<I", 9), "no valid type"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**61), "is the limit"),
        (b"tokenizer.ggml.eos", -3, b"bos", "twice"),
        (MATRIX, -8, b"k", "stored twice"),
        (MATRIX, 0, struct.pack("<I", 2**31), "impossible shape"),
        (MATRIX, 4, struct.pack("<q", -256), "impossible shape"),
        (MATRIX, 4, struct.pack("<q", 255), "not whole blocks"),
        (MATRIX, 4, struct.pack("<qq", 2**60, 2**60), MATRIX.decode()),
        (MATRIX, 20, struct.pack("<I", 99), "the type 99"),
        (MATRIX, 24, struct.pack("<Q", 0), "overlap"),
        (MATRIX, 24, struct.pack("<Q", 2**64 - 32), "impossible offset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_bytes(file, after, skipped, written, cause):
    data = bytearray(file.read_bytes())
    start = data.index(after) + len(after) + skipped
    data[start : start + len(written)] = written
    file.write_bytes(data)
    assert_refused(file, cause)


def test_a_file_that_is_cut_short(file):
    data = file.read_bytes()
    for size in (4, 23, 100, 5000, data.index(MATRIX), len(data) // 2, len(data) - 1):
        file.write_bytes(data[:size])
        assert_refused(file, "cut short")


def test_no_change_of_a_byte_in_the_header_is_a_crash(file):
    data, generator = file.read_bytes(), random.Random(0)
    header = [
        *range(data.index(b"tokenizer.ggml.tokens") + 64),
        *range(data.index(b"chat_template"), data.index(MATRIX)),
    ]
    for place in generator.sample(header, 60):
        file.write_bytes(data[:place] + generator.randbytes(1) + data[place + 1 :])
        result = run("bench", file, *BRIEFLY)
        assert result.returncode == 0 or (result.returncode == 1 and file.name in result.stderr), (place, result.stderr)


def test_parts_that_are_missing_or_mixed_up(contents, tmp_path):
    save_gguf(tmp_path / "x.gguf", *contents, split_max_tensors=12)
    first, second, third = sorted(tmp_path.iterdir())
    load(first)
    third.replace(second)
    assert f"{second.name} is not part 2 of 3" in refusal(first)
    second.unlink()
    assert f"has no {second.name}, a part of {first.name}" in refusal(tmp_path)


def test_a_name_that_stands_for_no_file_or_several(file, tmp_path):
    assert 'there is no file "acme/typo.gguf"' in refusal("acme/typo.gguf", env={"HF_HUB_OFFLINE": 1})
    (tmp_path / "other.gguf").symlink_to(tmp_path / "gone")
    assert "several GGUF files: model.gguf, other.gguf" in refusal(tmp_path)
    assert_refused(tmp_path / "other.gguf", "cannot read")
    load(f"{tmp_path}:{file.name}")
