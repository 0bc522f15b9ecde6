"""Every family, from every format, in every dtype, on every device, against the error table. No cell may skip."""

import pytest

from error_table import DTYPES, Judge, roll_out
from loading import refusal
from program import DEVICES, ROOT
from stored_formats import FORMATS
from tiny_models import TINY_MODELS

FAMILIES = ["qwen3_5_moe", "qwen3_moe", "qwen3_5", "gemma3", "qwen3", "qwen2", "llama"]  # the slowest first


@pytest.mark.parametrize("stored_as", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("device", DEVICES)
def test_a_cell_meets_the_error_table(tmp_path, report, device, family, stored_as):
    try:
        checkpoint = FORMATS[stored_as][0](TINY_MODELS[family], tmp_path)
        rollouts = {dtype: roll_out(checkpoint, device, dtype) for dtype in DTYPES}
        Judge(checkpoint).check(rollouts, report, f"{device} {family} {stored_as}")
    except pytest.skip.Exception as reason:
        pytest.fail(f"a cell was skipped: {reason}")


def test_the_matrix_has_every_family_that_the_program_knows(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "none"}')
    assert sorted(refusal(tmp_path).split("one of ")[1].split(", ")) == sorted(FAMILIES)


def test_the_docs_say_what_the_matrix_runs():
    page = (ROOT / "docs/models.md").read_text()
    section = page.split("## What runs\n")[1].split("\n## ")[0]
    rows = [
        [cell.strip() for cell in line.strip("|").split("|")] for line in section.splitlines() if line.startswith("| ")
    ]
    listed = {row[0]: row[1:] for row in rows}
    dtypes = ", ".join(DTYPES)
    assert listed.pop("`model_type`")[1:] == list(FORMATS)
    for family in FAMILIES:
        assert listed.pop(f"`{family}`")[1:] == ["all dtypes"] * len(FORMATS)
    assert listed == {"Format": ["Types"]} | {name: ["; ".join(types)] for name, (_, types) in FORMATS.items()}
    assert dtypes in section.replace("`", "")
