"""Downloads and the hub cache, against a mock hub, against huggingface_hub, and once against the real hub."""

import fcntl
import json
import os
import pty
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import _CACHED_NO_EXIST, HfApi, hf_hub_download, scan_cache_dir, try_to_load_from_cache

from gguf_writer import convert, save_gguf
from loading import BRIEFLY, load, refusal
from mock_hub import MODEL, etag_of, mock_hub
from program import REAL_MODEL, command, environment

WEIGHTS = "model.safetensors"
CACHE_VARIABLES = dict.fromkeys(["HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"])


@pytest.fixture
def hub(tiny_model):
    with mock_hub() as hub:
        hub.publish(tiny_model("qwen3"))
        yield hub


@pytest.fixture
def weights(tiny_model):
    return (tiny_model("qwen3") / WEIGHTS).read_bytes()


@pytest.fixture
def env(hub, tmp_path):
    """A new user, who knows no hub but the mock."""
    inherited = dict.fromkeys(name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")))
    return inherited | CACHE_VARIABLES | {"HF_ENDPOINT": hub.address + "/", "HOME": tmp_path, "no_proxy": "127.0.0.1"}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / ".cache/huggingface/hub"


@pytest.fixture
def dead_endpoint():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def cached(cache, name=WEIGHTS, revision="main"):
    """The file as huggingface_hub finds it."""
    path = try_to_load_from_cache(MODEL, name, cache_dir=cache, revision=revision)
    return Path(path).read_bytes() if isinstance(path, str) else path


def ranges(hub):
    return [request.range for request in hub.requests if request.server == "storage"]


def test_huggingface_hub_reads_our_download(hub, env, cache, weights):
    log = load(MODEL, env=env)
    assert f"Downloading {MODEL}/{WEIGHTS}" in log
    assert "100%" in log
    assert cached(cache) == weights
    assert cached(cache, "tokenizer.json") is _CACHED_NO_EXIST
    scan = scan_cache_dir(cache)
    assert (scan.warnings, [repo.repo_id for repo in scan.repos]) == ([], [MODEL])
    hub.requests.clear()
    hf_hub_download(MODEL, WEIGHTS, cache_dir=cache, endpoint=hub.address, token=False)
    assert not hub.downloads()


def test_we_read_huggingface_hubs_download(hub, env, cache):
    for name in hub.commits[hub.refs["main"]]:
        hf_hub_download(MODEL, name, cache_dir=cache, endpoint=hub.address, token=False)
    hub.requests.clear()
    load(MODEL, env=env | {"HF_HUB_OFFLINE": "1"})
    assert not hub.requests
    load(MODEL, env=env)
    assert not hub.downloads()


def test_a_second_run_only_asks_for_the_commit(hub, env):
    load(MODEL, env=env)
    hub.requests.clear()
    load(MODEL, env=env)
    assert {(request.method, request.name) for request in hub.requests} == {("HEAD", "config.json")}


def test_only_needed_files_are_downloaded(hub, env, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3_5"), tmp_path / "model")
    index_file = folder / "model.safetensors.index.json"
    index = json.loads(index_file.read_text())
    index["weight_map"] = {
        name: "vision.safetensors" if "visual" in name else shard for name, shard in index["weight_map"].items()
    }
    index_file.write_text(json.dumps(index))
    for name in ["vision.safetensors", "consolidated.safetensors", "pytorch_model.bin"]:
        (folder / name).write_text("unused")
    hub.publish(folder)
    configs = {file.name for file in folder.glob("*config.json")}
    load(MODEL, "--load-format", "dummy", env=env)
    assert hub.downloads() == configs
    load(MODEL, env=env)
    assert hub.downloads() == configs | {index_file.name, *index["weight_map"].values()} - {"vision.safetensors"}


def test_an_unknown_architecture_downloads_the_config_alone(hub, env):
    assert "mamba" in refusal(MODEL, "--hf-overrides", '{"model_type": "mamba"}', env=env)
    assert hub.downloads() == {"config.json"}


def test_revisions(hub, env, cache, weights, tiny_model):
    other = tiny_model("llama")
    commit = hub.publish(other, "refs/pr/1")
    load(MODEL, "--revision", "refs/pr/1", env=env)
    assert cached(cache, revision="refs/pr/1") == (other / WEIGHTS).read_bytes()
    load(MODEL, "--revision", commit, env=env | {"HF_HUB_OFFLINE": "true"})
    assert "has no revision v2" in refusal(MODEL, "--revision", "v2", env=env)
    assert "--revision must be" in refusal(MODEL, "--revision", "../v2", env=env)

    load(MODEL, env=env)
    assert cached(cache) == weights
    hub.refs["main"] = commit
    load(MODEL, env=env)
    assert cached(cache) == (other / WEIGHTS).read_bytes()


@pytest.mark.parametrize("source", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "file"])
def test_the_token_goes_to_the_hub_and_not_to_storage(hub, env, cache, source):
    hub.token = "hf_secret"
    if source == "file":
        cache.parent.mkdir(parents=True)
        (cache.parent / "token").write_text("hf_secret\r\n")
    else:
        env[source] = "hf_secret"
    assert "hf_secret" not in load(MODEL, env=env)
    seen = {(request.server, request.authorization) for request in hub.requests}
    assert seen == {("hub", "Bearer hf_secret"), ("storage", None)}


def test_a_model_that_cannot_be_had(hub, env, cache):
    assert "acme/tinny is neither a folder nor a model" in refusal("acme/tinny", env=env)
    assert "HF_HUB_OFFLINE forbids" in refusal(MODEL, env=env | {"HF_HUB_OFFLINE": "1"})
    assert "HF_ENDPOINT must be a URL" in refusal(MODEL, env=env | {"HF_ENDPOINT": "not a url"})
    hub.token = "hf_secret"
    assert "is gated" in refusal(MODEL, env=env)
    assert "check that your token" in refusal(MODEL, env=env | {"HF_TOKEN": "hf_wrong"})
    assert "stray character" in refusal(MODEL, env=env | {"HF_TOKEN": "hf_secret\nA: b"})
    assert not cache.exists()


def test_the_cache_serves_while_the_hub_is_down(env, dead_endpoint):
    down = env | {"HF_ENDPOINT": dead_endpoint}
    assert "cannot be reached" in refusal(MODEL, env=down)
    load(MODEL, "--load-format", "dummy", env=env)
    assert f"the cached copy of {MODEL} has no {WEIGHTS}" in refusal(MODEL, env=down)
    load(MODEL, env=env)
    assert "Using the cached copy" in load(MODEL, env=down)


def test_retries_resume_where_the_connection_broke(hub, env, cache, weights):
    hub.outages = [503, 429]
    hub.cuts = [1000] * 7
    load(MODEL, env=env)
    assert ranges(hub) == [None, *(f"bytes={1000 * n}-" for n in range(1, 8))]
    assert cached(cache) == weights


def test_storage_that_ignores_ranges(hub, env, cache, weights):
    hub.cuts, hub.obeys_ranges = [1000], False
    load(MODEL, env=env)
    assert cached(cache) == weights


def test_the_next_run_resumes_a_failed_download(hub, env, cache, weights):
    hub.cuts = [500_000] + [0] * 20
    assert "run again to resume" in refusal(MODEL, env=env)
    assert cached(cache) is None
    assert [file.name for file in cache.glob(f"*/blobs/{etag_of(weights)}*")] == [etag_of(weights) + ".incomplete"]
    hub.cuts = []
    hub.requests.clear()
    assert "Resuming" in load(MODEL, env=env)
    assert ranges(hub) == ["bytes=500000-"]
    assert cached(cache) == weights


@pytest.mark.parametrize("size", [100, 2_000_000])
def test_some_other_file_is_never_kept(hub, env, cache, weights, size):
    hub.stored_instead = b"x" * size
    assert f"cannot download {WEIGHTS}" in refusal(MODEL, env=env)
    hub.stored_instead = None
    load(MODEL, env=env)
    assert cached(cache) == weights


def test_a_deleted_blob_is_downloaded_again(env, cache, weights):
    load(MODEL, env=env)
    next(cache.glob(f"*/blobs/{etag_of(weights)}")).unlink()
    load(MODEL, env=env)
    assert cached(cache) == weights


def test_runs_at_once_download_once(hub, env, cache, weights):
    hub.cuts = [1000] * 3
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: load(MODEL, env=env), range(3)))
    assert ranges(hub).count(None) == 1
    assert cached(cache) == weights


def test_waits_for_huggingface_hubs_lock(hub, env, cache, weights):
    lock_file = cache / ".locks/models--acme--tiny" / f"{etag_of(weights)}.lock"
    lock_file.parent.mkdir(parents=True)
    with lock_file.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(command("bench", MODEL, *BRIEFLY), env=environment(env), stderr=subprocess.PIPE)
        assert any(b"Waiting for another process" in line for line in process.stderr)
        assert WEIGHTS not in hub.downloads()
    process.communicate()
    assert process.returncode == 0


@pytest.mark.parametrize(("header", "message"), [("ETag", "malformed ETag"), ("X-Repo-Commit", "no valid commit")])
def test_names_from_the_hub_cannot_leave_the_cache(hub, env, tmp_path, header, message):
    hub.forged_headers = {header: "../../../escaped"}
    assert message in refusal(MODEL, env=env)
    assert not list(tmp_path.rglob("escaped*"))


@pytest.mark.parametrize(
    ("variable", "suffix"), [("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")]
)
def test_where_the_cache_is(env, tmp_path, weights, variable, suffix):
    load(MODEL, env=env | {"XDG_CACHE_HOME": tmp_path / "weakest", variable: "~/chosen"})
    assert cached(tmp_path / "chosen" / suffix) == weights


def test_a_cache_that_cannot_be_written(env, tmp_path):
    (tmp_path / "file").touch()
    assert "HF_HUB_CACHE moves the cache" in refusal(MODEL, env=env | {"HF_HUB_CACHE": tmp_path / "file"})


def test_a_terminal_gets_a_bar(env):
    screen, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen(command("bench", MODEL, *BRIEFLY), env=environment(env), stderr=terminal):
        os.close(terminal)
        with suppress(OSError):  # how a terminal ends
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert b"\r[" + b"=" * 30 + b"] 100%" in shown


@pytest.mark.hub
def test_a_real_download_equals_huggingface_hubs(real_model, tmp_path):
    load(REAL_MODEL, env={"HF_HUB_CACHE": tmp_path})
    for name in [WEIGHTS, "config.json", "tokenizer.json", "tokenizer_config.json"]:
        ours = Path(hf_hub_download(REAL_MODEL, name, cache_dir=tmp_path, local_files_only=True))
        assert etag_of(ours.read_bytes()) == etag_of((real_model / name).read_bytes())


@pytest.fixture
def gguf_hub(hub, tiny_model, tmp_path):
    """A repository as Unsloth lays one out. Only the files that a test should choose are real."""
    folder = tmp_path / "repository"
    (folder / "Q8_0").mkdir(parents=True)
    shutil.copy(tiny_model("qwen3") / "config.json", folder)
    contents, _ = convert(tiny_model("qwen3"), "F16")
    save_gguf(folder / "tiny-Q4_K_M.gguf", *contents)
    save_gguf(folder / "Q8_0/tiny-Q8_0.gguf", *contents, split_max_tensors=20)
    for name in ("tiny-UD-Q4_K_M", "tiny-Q4_K_S", "tiny-BF16", "mmproj-F16", "imatrix_unsloth"):
        (folder / f"{name}.gguf").write_text(name)
    hub.publish(folder)
    return hub


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("q4_k_m", {"tiny-Q4_K_M.gguf"}),
        ("tiny-Q4_K_M.gguf", {"tiny-Q4_K_M.gguf"}),
        ("Q8_0", {"Q8_0/tiny-Q8_0-00001-of-00002.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf"}),
    ],
)
def test_a_tag_downloads_its_gguf_files_alone_and_then_works_offline(gguf_hub, env, cache, tag, files):
    load(f"{MODEL}:{tag}", env=env)
    assert gguf_hub.downloads() == files
    assert all(cached(cache, name).startswith(b"GGUF") for name in files)
    load(f"{MODEL}:{tag}", env=env | {"HF_HUB_OFFLINE": 1})
    gguf_hub.lists_files = False
    load(f"{MODEL}:{tag}", env=env)


def test_the_mock_lists_files_where_huggingface_hub_looks(gguf_hub):
    commit = gguf_hub.refs["main"]
    info = HfApi(gguf_hub.address, token=False).model_info(MODEL, revision=commit)
    assert [file.rfilename for file in info.siblings] == list(gguf_hub.commits[commit])


def test_a_missing_or_wrong_tag_shows_the_choices(gguf_hub, env):
    for name, cause in {MODEL: "several GGUF files", f"{MODEL}:F16": 'no GGUF file for "F16"'}.items():
        error = refusal(name, env=env)
        assert cause in error
        assert "tiny-Q4_K_M.gguf" in error
        assert "mmproj" not in error
    gguf_hub.lists_files = False
    assert "cannot be listed (HTTP status 404)" in refusal(f"{MODEL}:Q4_K_M", env=env)
    assert not gguf_hub.downloads()


def test_a_listed_name_cannot_leave_the_cache(gguf_hub, env):
    files = gguf_hub.commits[gguf_hub.refs["main"]]
    files["../../tiny-Q6_K.gguf"] = files["tiny-Q4_K_M.gguf"]
    assert 'no GGUF file for "Q6_K"' in refusal(f"{MODEL}:Q6_K", env=env)
    assert not gguf_hub.downloads()


def publish_large_gguf(hub, source, folder, kind, block_bytes):
    """The file is longer than the part that is downloaded for its header."""
    (architecture, keys, tensors), _ = convert(source, "F16")
    tensors = {"blk.9.ffn_up.weight": (kind, np.zeros((40_000_000 // block_bytes, block_bytes), np.uint8))} | tensors
    folder.mkdir()
    save_gguf(folder / "large.gguf", architecture, keys, tensors)
    hub.publish(folder)


def test_a_gguf_type_is_refused_from_the_header_alone(hub, env, cache, tiny_model, tmp_path):
    publish_large_gguf(hub, tiny_model("llama"), tmp_path / "repository", "IQ2_XXS", 66)
    (tmp_path / "tmp").mkdir()
    assert "large.gguf: " in (error := refusal(MODEL, env=env | {"TMPDIR": tmp_path / "tmp"}))
    assert "IQ2_XXS, which is not supported" in error
    assert not [*cache.glob("*/blobs/*"), *(tmp_path / "tmp").iterdir()]


def test_a_large_gguf_file_loads_after_its_header(hub, env, cache, tiny_model, tmp_path):
    publish_large_gguf(hub, tiny_model("llama"), tmp_path / "repository", "Q8_0", 34)
    hub.cuts = [1000]
    load(MODEL, env=env)
    assert ranges(hub) == [None, "bytes=1000-", None]
    assert cached(cache, "large.gguf") == (tmp_path / "repository/large.gguf").read_bytes()
