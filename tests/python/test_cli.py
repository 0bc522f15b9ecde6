"""The command line, chat and bench."""

import json
import os
import re
import select
import shlex
import statistics
import subprocess
import unicodedata

import pytest

from completions import SMALL_CACHE, call
from program import command, run, serve
from text_model import LONG_CONTEXT, with_tokenizer


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return with_tokenizer(tiny_model("qwen2"), tmp_path_factory.mktemp("text"))


def test_help_lists_commands_and_options():
    assert {"serve", "chat", "bench"} <= set(run().stdout.split())
    result = run("serve", "--help")
    assert result.returncode == 0
    assert all(flag in result.stdout for flag in ("--port", "--max-model-len", "--context-length"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("frobnicate", "frobnicate"),
        ("serve", "no model"),
        ("serve MODEL –tp 1", "en dash"),
        ("serve MODEL -tp 2", "--tensor-parallel-size 2 is not implemented"),
        ("serve MODEL --kv_cache_dtype=int3", "--kv-cache-dtype"),
        ("serve MODEL --enable-lora", "--enable-lora is not implemented"),
        ("serve MODEL --max-modle-len 5", "--max-modle-len"),
        ("serve MODEL --port 70000", "--port"),
        ("serve MODEL --api-key ''", "--api-key"),
        ("serve MODEL --default-chat-template-kwargs []", "JSON object"),
        ("chat MODEL --threads many", "--threads"),
        ("chat MODEL --dtype 'int\n3'", "dtype"),
        ("chat ./absent/folder/here", "absent"),
        ("bench MODEL --decode 1,0", "--decode"),
        ("bench MODEL --prefill 5000", "1024"),
        ("bench MODEL --decode 64 --max-total-tokens 2048", "--decode 64"),
    ],
)
def test_a_mistake_is_one_line(model, arguments, cause):
    result = run(*(model if word == "MODEL" else word for word in shlex.split(arguments)), timeout=60)
    assert (result.returncode, result.stdout) == (1, "")
    last = result.stderr.splitlines()[-1]
    assert last.startswith("error: ")
    assert cause in last


@pytest.mark.parametrize(
    "flags",
    [
        "--trust-remote-code --tp 1 --attention-backend flashinfer --mem-fraction-static 0.75 --context-length 512"
        " --max-running-requests 12 --served-model-name a_b --dtype half",
        "--enforce-eager --served_model_name=a_b -tp 1 --trust_remote_code --dtype auto --kv-cache-dtype auto"
        " --max-model-len 100 --max_model_len 512 --max-num-seqs=12 --max-num-batched-tokens 4000"
        " --gpu-memory-utilization 0.90 --swap-space 12 --disable-log-requests --disable-log-stats --max-log-len 100",
    ],
)
def test_other_engines_command_lines(model, flags):
    log = []
    with serve(f"--model-path={model}", *flags.split(), "--max-total-tokens", 4096, log=log) as address:
        info = call(address, "/server_info")
    assert (info["model_name"], info["max_model_len"], info["max_num_seqs"]) == ("a_b", 512, 12)
    (notice,) = (line for line in log if "no effect" in line)
    assert "--trust-remote-code" in notice


def is_control(character):
    return unicodedata.category(character) == "Cc" and character not in "\n\t"


def test_piped_chat_keeps_the_history_and_tames_control_characters(model):
    def answer(messages):
        body = {"messages": messages, "seed": 3, "top_k": 1, "max_tokens": 150, "repetition_penalty": 1}
        return call(address, "/v1/chat/completions", body)["choices"][0]["message"]

    system = {"role": "system", "content": "be short"}
    one, two = ({"role": "user", "content": text} for text in ("hello 東京", "and then"))
    with serve(model, *SMALL_CACHE) as address:
        first = answer([system, one])
        answers = [first, answer([system, one, first, two]), answer([system, two])]
    text = "".join(message["content"] + "\n" for message in answers)
    flags = ["--system-prompt", "be short", "--top-k", 1, "--max-tokens", 150, *SMALL_CACHE]
    result = run("chat", model, *flags, stdin="\ufeffhello 東京\r\n\nand then\n/clear\nand then")
    assert result.returncode == 0
    assert any(map(is_control, text))
    assert not any(map(is_control, result.stdout))
    assert re.sub(r"\\(?:x|u00)([0189][0-9a-f]|7f)", lambda found: chr(int(found[1], 16)), result.stdout) == text


def test_chat_needs_a_tokenizer(tiny_model):
    result = run("chat", tiny_model("qwen2"), *SMALL_CACHE)
    assert result.returncode == 1
    assert "--tokenizer" in result.stderr


def test_chat_in_a_terminal(model, tmp_path):
    # With an end of text that is never drawn, only Ctrl-C ends an answer.
    endless = with_tokenizer(model, tmp_path)
    (endless / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages[-1].content }}"}))
    for name in ("config.json", "generation_config.json"):
        (endless / name).write_text(json.dumps(json.loads((endless / name).read_text()) | {"eos_token_id": None}))
    terminal, device = os.openpty()

    def read_until(pattern):
        shown = b""
        while not re.search(pattern, shown, re.DOTALL):
            assert select.select([terminal], [], [], 60)[0], shown
            shown += os.read(terminal, 1 << 16)

    arguments = ["setsid", "--ctty", *command("chat", endless, *LONG_CONTEXT)]
    with subprocess.Popen(arguments, stdin=device, stdout=device, stderr=device) as process:
        try:
            read_until(rb"\n> $")
            for _ in range(2):
                os.write(terminal, b"hello\n")
                read_until(rb"^.{200}")
                os.write(terminal, b"\x03")
                read_until(rb"\n> $")
            os.write(terminal, b"\xff\n")
            read_until(rb"error: .*UTF-8.*\n> $")
            os.write(terminal, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(terminal)
            os.close(device)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_bench_json(tiny_model, family):
    flags = "--prefill 100,30 --decode 1,5 --context 70 --decode-tokens 6 --repeats 3 --top-p 0.5 --peak-gbps 50 --json"
    result = run("bench", *flags.split(), tiny_model(family), "--max-num-batched-tokens", 64, *SMALL_CACHE)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["sampling"]["top_p"] == 0.5
    rows = report["results"]
    cases = [(row["test"], row["batch"], row["prompt_tokens"]) for row in rows]
    assert cases == [("prefill", 1, 100), ("prefill", 1, 30), ("decode", 1, 70), ("decode", 5, 70)]
    for row in rows:
        assert row["tokens_per_second"] == statistics.median(row["runs"])
        assert row["share_of_limit"] == row["gb_per_second"] / 50
    # Ratios, in which the time cancels: a token costs the same arithmetic in any batch, but shares the weights.
    alone, batched = (
        {key: row[key] / row["tokens_per_second"] for key in ("tflops", "gb_per_second")} for row in rows[2:]
    )
    assert batched["tflops"] == pytest.approx(alone["tflops"], rel=0.05)
    assert alone["gb_per_second"] / 5 < batched["gb_per_second"] < alone["gb_per_second"] / 2


def test_bench_runs_a_built_in_shape_with_no_download(tmp_path):
    flags = ["--prefill", 4, "--repeats", 1, "--max-total-tokens", 256]
    result = run("bench", "Qwen/Qwen3-0.6B", *flags, env={"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path})
    assert result.returncode == 0, result.stderr
    heading, row = (line.split() for line in result.stdout.splitlines())
    assert heading == ["test", "batch", "prompt", "tokens/s", "range", "GB/s", "TFLOP/s"]
    assert row[:3] == ["prefill", "1", "4"]
