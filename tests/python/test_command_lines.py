"""Command lines as people type them for SGLang and vLLM, on tiny models under the real names.

Only the ports differ, and the number of ranks.
"""

import shlex

import pytest

from completions import call
from gguf_models import saved_model
from gguf_writer import write_gguf
from program import serve
from stored_formats import as_fp8
from text_model import with_tokenizer
from tiny_models import TINY_MODELS

CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 5, "ignore_eos": True}


def start_and_chat(line, name, env=None):
    """Returns /server_info."""
    log = []
    model, *flags = shlex.split(line.replace("--model-path ", "--model-path="))
    with serve(model, *flags, env=env, log=log) as address:
        address = address.replace("0.0.0.0", "127.0.0.1")
        assert call(address, "/v1/chat/completions", CHAT | {"model": name})["usage"]["completion_tokens"] == 5
        info = call(address, "/server_info")
    labels = [line.split(":")[0] for line in log]
    assert [label for label in labels if label != "notice"] == ["model", "device", "cache", "serving"]
    assert sum("no effect" in line for line in log) == 1
    return info


@pytest.mark.parametrize(
    ("family", "line"),
    [
        (
            "qwen3",
            "--model-path Qwen/Qwen3-32B-FP8 --host 0.0.0.0 --port 0 --trust-remote-code --tp 1"
            " --attention-backend flashinfer --mem-fraction-static 0.75",
        ),
        (
            "qwen3_moe",
            "--model-path Qwen/Qwen3-30B-A3B-Instruct-2507-FP8 --host 0.0.0.0 --port 0 --reasoning-parser qwen3"
            " --tool-call-parser qwen --attention-backend flashinfer --mem-fraction-static 0.8",
        ),
    ],
    ids=["dense", "experts"],
)
def test_sglang(tmp_path, family, line):
    name, commit = line.split()[1], "a" * 40
    cached = tmp_path / f"models--{name.replace('/', '--')}"
    as_fp8(TINY_MODELS[family], tmp_path / "saved")
    with_tokenizer(tmp_path / "saved", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    info = start_and_chat(line, name, {"HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": 1})
    assert (info["family"], "8" in info["weight_formats"]) == (family, True)


def test_vllm(tmp_path, monkeypatch):
    write_gguf(saved_model("gemma3"), tmp_path / "gemma-3-27b-it-Q5_K_M.gguf", "Q5_K_M")
    monkeypatch.chdir(tmp_path)
    line = (
        "gemma-3-27b-it-Q5_K_M.gguf --host 0.0.0.0 --port 0 --enforce-eager --served-model-name gemma3"
        " --tensor-parallel-size 1 --trust-remote-code --dtype auto --kv-cache-dtype auto --max-model-len 1024"
        " --max-num-seqs 12 --max-num-batched-tokens 4000 --gpu-memory-utilization 0.90 --swap-space 12"
        " --disable-log-requests --disable-log-stats --max-log-len 100"
    )
    info = start_and_chat(line, "gemma3")
    assert (info["max_model_len"], info["max_num_seqs"], "Q5_K" in info["weight_formats"]) == (1024, 12, True)
