"""GGUF files against the gguf package, and against the same weights and tokenizers in transformers' layout."""

import json
import lzma
import shutil
import subprocess

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from safetensors.torch import save_file

from completions import call, complete, random_prompts
from gguf_blocks import TYPES, decode
from gguf_metadata import tokenizer_metadata
from gguf_models import CONFIGS, GEMMA_TEMPLATE, random_text, saved_model, score, serve_small
from gguf_writer import convert, every_type, save_gguf, write_gguf
from program import BINARY, DEVICES, SHARED
from text_model import tokenizer_of
from tiny_models import VOCAB_SIZE

[IDS] = random_prompts([150], VOCAB_SIZE)
CHAT = [{"role": "user", "content": "hello  東\n\nthere"}]


@pytest.mark.parametrize("kind", TYPES)
def test_decoders_agree_with_the_gguf_package(tmp_path, kind):
    """The bytes are random throughout, so scales are also subnormal, infinite and NaN."""
    size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]][1]
    blocks = np.random.default_rng(0).integers(0, 256, (4096, size), dtype=np.uint8)
    blocks.tofile(tmp_path / "blocks")
    ours = subprocess.check_output([BINARY.with_name("decode_blocks"), kind, tmp_path / "blocks"])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(np.frombuffer(ours, np.float32), decode(blocks, kind).ravel())


def save_twin(source, weights, folder):
    """The same values as float32 safetensors."""
    shutil.copytree(source, folder)
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "model.safetensors")
    return folder


def scores_of(model, *flags):
    with serve_small(model, *flags) as address:
        return score(address, IDS)


@pytest.mark.parametrize(
    ("architecture", "types", "fuse_experts"),
    [*((name, None, False) for name in CONFIGS), ("qwen35", "Q4_K_M", False), ("qwen35moe", "Q5_K_M", True)],
)
def test_a_file_matches_its_values_as_safetensors(tmp_path, architecture, types, fuse_experts):
    """Both kinds of Qwen3.5 have 2 key heads and 6 value heads."""
    source, file = saved_model(architecture), tmp_path / "model.gguf"
    weights = write_gguf(source, file, types or every_type(), fuse_experts=fuse_experts)
    assert scores_of(file) == pytest.approx(scores_of(save_twin(source, weights, tmp_path / "twin")), abs=3e-4)


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),  # replaces rope_freqs
        ("llama", {"num_hidden_layers": 1}),  # keeps it
        ("qwen35", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}),
        ("gemma3", {"sliding_window": 9}),
    ],
)
def test_overrides_mean_what_they_do_for_safetensors(tmp_path, architecture, overrides):
    source, file = saved_model(architecture), tmp_path / "model.gguf"
    write_gguf(source, file)
    flags = ["--hf-overrides", json.dumps(overrides)]
    assert scores_of(file, *flags) == pytest.approx(scores_of(source, *flags), abs=3e-4)


def test_a_block_for_further_predictions_is_ignored(tmp_path):
    (architecture, keys, tensors), _ = convert(saved_model("qwen35"))
    keys |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    keys["qwen35.attention.recurrent_layers"] = [True, False, False]
    save_gguf(
        tmp_path / "a.gguf", architecture, keys, tensors | {"blk.2.nextn.enorm.weight": tensors["output_norm.weight"]}
    )
    assert scores_of(tmp_path / "a.gguf") == pytest.approx(scores_of(saved_model("qwen35")), abs=3e-4)


def test_parts_and_folders_give_the_bits_of_one_file(tmp_path):
    contents, _ = convert(saved_model("llama"), "Q4_K_M")
    (tmp_path / "parts").mkdir()
    save_gguf(tmp_path / "one-Q4_K_M.gguf", *contents)
    save_gguf(tmp_path / "parts/x.gguf", *contents, split_max_tensors=20, small_first_shard=True)
    for name in ("mmproj-F16.gguf", "._x.gguf", "config.json"):
        (tmp_path / "parts" / name).write_text("not a model")
    expected = scores_of(tmp_path / "one-Q4_K_M.gguf")
    for model in ("/parts/x-00001-of-00003.gguf", "/parts/x-00003-of-00003.gguf", "/parts", ":Q4_K_M"):
        assert scores_of(f"{tmp_path}{model}").equal(expected)


def test_a_file_with_no_tokenizer_takes_ids_or_another_files_tokenizer(tmp_path):
    write_gguf(saved_model("qwen2"), tmp_path / "bare.gguf", metadata={"tokenizer.ggml.model": "none"})
    write_gguf(saved_model("gemma3"), tmp_path / "other.gguf")
    with serve_small(tmp_path / "bare.gguf") as address:
        assert not call(address, "/server_info")["has_tokenizer"]
        complete(address, [IDS], 2)
    with serve_small(tmp_path / "bare.gguf", "--tokenizer", tmp_path / "other.gguf") as address:
        assert call(address, "/tokenize", {"messages": CHAT})["tokens"] == chat_ids(saved_model("gemma3"))


def chat_ids(folder):
    text = f"<start_of_turn>user\n{CHAT[0]['content']}<end_of_turn>\n<start_of_turn>model\n"
    return tokenizer_of(folder).encode(text).ids


@pytest.mark.parametrize("dtype", ["auto", "float32", "bfloat16", "float16"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_lone_gemma_file_chats_in_every_dtype(tmp_path, device, dtype):
    source, file = saved_model("gemma3"), tmp_path / "gemma-3-Q5_K_M.gguf"
    write_gguf(source, file, "Q5_K_M")
    with serve_small(file, device=device, dtype=dtype) as address:
        body = {"messages": CHAT, "max_tokens": 8, "seed": 0, "ignore_eos": True, "return_token_ids": True}
        reply = call(address, "/v1/chat/completions", body)
    [choice] = reply["choices"]
    assert reply["prompt_token_ids"] == chat_ids(source)
    assert choice["message"]["content"] == tokenizer_of(source).decode(choice["token_ids"]) != ""


@pytest.mark.parametrize(
    "template", [GEMMA_TEMPLATE, GEMMA_TEMPLATE.removeprefix("{{ bos_token }}")], ids=["kept", "cut"]
)
def test_a_chat_has_exactly_one_bos(tmp_path, template):
    source, file = saved_model("gemma3"), tmp_path / "model.gguf"
    write_gguf(source, file, metadata={"tokenizer.chat_template": template})
    expected = chat_ids(source)
    assert (expected[0], expected.count(2)) == (2, 1)
    with serve_small(file) as address:
        assert call(address, "/tokenize", {"messages": CHAT})["tokens"] == expected
        body = {"messages": CHAT, "max_tokens": 1, "return_token_ids": True}
        assert call(address, "/v1/chat/completions", body)["prompt_token_ids"] == expected
        assert call(address, "/tokenize", {"prompt": "a"})["tokens"].count(2) == 1


def test_stop_tokens_and_sampling_defaults_come_from_the_file(tmp_path):
    source, file = saved_model("gemma3"), tmp_path / "model.gguf"
    defaults = {"temp": 0.5, "top_k": 64, "top_p": 0.75, "min_p": 0.125, "penalty_repeat": 1.25}
    write_gguf(source, file, metadata={f"general.sampling.{key}": value for key, value in defaults.items()})
    with serve_small(file) as address:
        assert sorted(call(address, "/server_info")["default_sampling"].values()) == sorted(defaults.values())
        for token, reason in {"<eos>": "stop", "<end_of_turn>": "stop", "</s>": "length"}.items():
            body = {"prompt": "a", "max_tokens": 2, "logit_bias": {tokenizer_of(source).token_to_id(token): 100}}
            assert call(address, "/v1/completions", body)["choices"][0]["finish_reason"] == reason


def test_sentencepiece_scores_give_the_ids_of_the_merges(tmp_path):
    source, text = saved_model("gemma3"), random_text(20000, 1, "etaoinshrdlu   é東🙂\nß▁")
    write_gguf(source, tmp_path / "model.gguf")
    with serve_small(tmp_path / "model.gguf") as address:
        assert call(address, "/tokenize", {"prompt": text})["tokens"] == tokenizer_of(source).encode(text).ids


def read_lines(name):
    return (SHARED / "tokenizers/vectors" / name).read_bytes().decode().split("\n")[:-1]


@pytest.mark.shared
@pytest.mark.parametrize(
    ("family", "architecture", "size", "llama_cpp_name"),
    [
        ("gemma3", "gemma3", 262208, None),
        ("qwen3", "qwen3", 151936, "qwen2"),
        ("llama3.1", "llama", 128256, "llama-bpe"),
    ],
)
def test_real_vocabularies_give_the_published_ids(tmp_path, family, architecture, size, llama_cpp_name):
    for packed in (SHARED / "tokenizers" / family).iterdir():
        (tmp_path / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
    save_gguf(tmp_path / "vocabulary.gguf", architecture, tokenizer_metadata(tmp_path, architecture, size), {})
    cases = [json.loads(line) for line in read_lines(f"{family}.jsonl")]
    if llama_cpp_name:
        texts = "\n".join(read_lines(f"ggml-vocab-{llama_cpp_name}.gguf.inp")).split("\n__ggml_vocab_test__")[:-1]
        for i, line in enumerate(read_lines(f"ggml-vocab-{llama_cpp_name}.gguf.out")):
            cases.append({"text": texts[i][i > 0 :], "ids": list(map(int, line.split()))})
    flags = ["--load-format", "dummy", "--hf-overrides", json.dumps({"vocab_size": size})]
    with serve_small(saved_model("qwen2"), "--tokenizer", tmp_path / "vocabulary.gguf", *flags) as address:
        for case in cases:
            ids = call(address, "/tokenize", {"prompt": case["text"], "add_special_tokens": False})["tokens"]
            assert ids == case["ids"], case["text"]
            assert call(address, "/detokenize", {"tokens": ids})["prompt"] == case.get("decoded", case["text"])
