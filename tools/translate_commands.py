"""Copies a compile_commands.json, with nvcc's commands rewritten for clang-tidy: translate_commands.py FROM TO."""

import json
import shlex
import sys
from itertools import pairwise
from pathlib import Path

SHARED_FLAGS = ("-D", "-I", "-std=")


def for_clang(entry: dict[str, str]) -> dict[str, str]:
    if not entry["file"].endswith(".cu"):
        return entry
    words = shlex.split(entry["command"])
    toolkit = Path(words[0]).resolve().parents[1]
    flags = [word for word in words if word.startswith(SHARED_FLAGS)]
    flags += [f"-isystem{folder}" for flag, folder in pairwise(words) if flag == "-isystem"]
    # The host's pass sees the kernels' bodies too.
    cuda = ["-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl"]
    return entry | {"command": shlex.join(["clang++", *cuda, *flags, "-c", entry["file"]])}


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    target.parent.mkdir(exist_ok=True)
    target.write_text(json.dumps([for_clang(entry) for entry in json.loads(source.read_text())]))
