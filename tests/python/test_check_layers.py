import subprocess
import sys

import pytest

from program import ROOT

HEADERS = ["base/error.h", "ops/step.h", "backend/cpu/pool.h", "engine/engine.h", "engine/runner.h", "server/server.h"]
HEADERS += ["text/tokenizer.h", "text/parsing/parser.h"]


def check(root, file, text):
    for name, content in (dict.fromkeys(HEADERS, "") | {file: text}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return subprocess.run([sys.executable, ROOT / "tools/check_layers.py", root], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("file", "header"),
    [
        ("models/llama.cpp", '"base/error.h"'),
        ("backend/gpu/hopper/gemm.cu", '"ops/step.h"'),
        ("engine/engine.cpp", '"backend/cpu/pool.h"'),
        ("cli/main.cpp", '"server/server.h"'),
        ("cli/main.cpp", '"engine/engine.h"'),
        ("server/chat.cpp", '"text/parsing/parser.h"'),
        ("base/files.cpp", "<sys/mman.h>"),
    ],
)
def test_allows(tmp_path, file, header):
    result = check(tmp_path, file, f"#include {header}\n")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("file", "header"),
    [
        ("base/files.cpp", '"ops/step.h"'),
        ("scheduler/pool.h", "<ops/step.h>"),
        ("text/bpe.cpp", '"../ops/step.h"'),
        ("backend/gpu/tile.cuh", '"backend/cpu/pool.h"'),
        ("server/routes.cpp", '"engine/runner.h"'),
        ("server/chat.cpp", '"text/tokenizer.h"'),
        ("cli/main.cpp", '"ops/step.h"'),
        ("engine/engine.h", '"ops/step.h"'),
    ],
)
def test_names_the_line_of_a_forbidden_include(tmp_path, file, header):
    result = check(tmp_path, file, f"// A comment.\n#include {header}\n")
    assert result.returncode == 1
    assert f"{file}:2: includes" in result.stderr


def test_refuses_a_folder_that_is_not_in_the_table(tmp_path):
    result = check(tmp_path, "misc/helpers.h", "")
    assert result.returncode == 1
    assert "misc/helpers.h: is in no layer" in result.stderr
