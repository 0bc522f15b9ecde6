"""Checks that each include under a source folder points only at what its layer may see: check_layers.py FOLDER."""

import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import Path

BACKENDS = ["backend/reference", "backend/cpu", "backend/gpu"]
PUBLIC_API = ["base", "engine/engine.h", "engine/inspect.h", "engine/options.h", "engine/request.h"]

# A layer may include itself, the headers and layers in its row, and whatever those layers may include.
LAYERS: dict[str, list[str]] = {
    "base": [],
    "formats": ["base"],
    "ops": ["formats"],
    **{backend: ["ops"] for backend in BACKENDS},
    "checkpoint": ["formats"],
    "text/parsing": ["base"],
    "text": ["base"],
    "media": ["base"],
    "models": ["ops", "checkpoint"],
    "scheduler": ["base"],
    "engine": [*BACKENDS, "text", "media", "models", "scheduler"],
    "server": [*PUBLIC_API, "text/parsing"],
    "cli": ["server"],
    "python": [*PUBLIC_API, "text/parsing"],
}

SUFFIXES = {".h", ".cpp", ".cuh", ".cu"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def layer_of(path: str) -> str | None:
    return next((layer for layer in LAYERS if path.startswith(f"{layer}/")), None)


def visible_from(layer: str) -> set[str]:
    return {layer}.union(*map(visible_from, LAYERS.get(layer, [])))


def includes(root: Path, file: str) -> Iterator[tuple[int, str]]:
    """Yields the line number and the path from `root` of each header of ours that `file` includes."""
    for number, line in enumerate((root / file).read_text().splitlines(), start=1):
        if found := INCLUDE.match(line):
            candidates = (
                posixpath.normpath(posixpath.join(start, found[1])) for start in (posixpath.dirname(file), "")
            )
            if header := next((path for path in candidates if (root / path).is_file()), None):
                yield number, header


def violations(root: Path) -> Iterator[str]:
    for file in sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.suffix in SUFFIXES):
        layer = layer_of(file)
        if layer is None:
            yield f"{root / file}: is in no layer; add its folder to tools/check_layers.py"
            continue
        # Through a public header, a front end would see whatever that header includes.
        visible = set(PUBLIC_API) if file in PUBLIC_API else visible_from(layer)
        for number, header in includes(root, file):
            if header not in visible and layer_of(header) not in visible:
                yield f"{root / file}:{number}: includes {header}, but may see only {', '.join(sorted(visible))}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1]))) or 0)
