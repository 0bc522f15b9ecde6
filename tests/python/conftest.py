"""The markers gpu, hub and shared, which skip where the thing is absent, and the models that tests share."""

import functools
import json
import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pytest

from program import REAL_MODEL, SHARED, StartError, serve
from tiny_models import TINY_MODELS

# transformers prefers these packages' kernels to its own code, and they compute float32 in TF32.
sys.modules.update(fla=None, causal_conv1d=None)
os.environ["USE_HUB_KERNELS"] = "NO"


@functools.cache
def gpu_obstacle():
    """Why `--device cuda` cannot be used here, or None. Any other failure to start is left for the tests to show."""
    with TemporaryDirectory() as folder, ExitStack() as server:
        Path(folder, "config.json").write_text(json.dumps(TINY_MODELS["qwen3"].config))
        try:
            server.enter_context(
                serve(folder, "--device", "cuda", "--load-format", "dummy", "--max-total-tokens", 1024)
            )
        except StartError as error:
            found = re.search("no usable NVIDIA GPU|no CUDA support|needs Ampere or later", str(error))
            return found and found[0]
    return None


@functools.cache
def has_hub():
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import OfflineModeIsEnabled

    try:
        get_hf_file_metadata(hf_hub_url(REAL_MODEL, "config.json"), timeout=30)
    except (httpx.HTTPError, OfflineModeIsEnabled):
        return False
    return True


def require_hub():
    if not has_hub():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("cannot reach the Hugging Face hub")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu_obstacle():
        pytest.skip(gpu_obstacle())
    if item.get_closest_marker("shared") and not SHARED.is_dir():
        pytest.skip("no folder ../shared")
    if item.get_closest_marker("hub"):
        require_hub()


@pytest.fixture(scope="session")
def real_model():
    """The folder of REAL_MODEL in the standard hub cache."""
    from huggingface_hub import snapshot_download

    require_hub()
    return Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Maps a name in TINY_MODELS to its folder, which has no tokenizer. Copy the folder before changing it."""
    from random_models import save_random_model

    @functools.cache
    def folder_of(name):
        return save_random_model(TINY_MODELS[name], tmp_path_factory.mktemp(name))

    return folder_of


@pytest.fixture
def report(record_property):
    """Adds a line to the figures that are printed when the run ends, from parallel workers too."""
    return functools.partial(record_property, "figure")


def pytest_terminal_summary(terminalreporter):
    results = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    if figures := [value for result in results for name, value in result.user_properties if name == "figure"]:
        terminalreporter.section("measured")
        terminalreporter.line("\n".join(sorted(figures)))
