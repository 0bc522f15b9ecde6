"""Installs a conda environment file without a conda tool: create_environment.py FILE PREFIX."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import rattler
import yaml


async def create(file: Path, prefix: Path) -> None:
    spec = yaml.safe_load(file.read_text())
    from_conda = [entry for entry in spec["dependencies"] if isinstance(entry, str)]
    from_pip = [name for entry in spec["dependencies"] if isinstance(entry, dict) for name in entry["pip"]]
    packages = await rattler.solve(spec["channels"], from_conda, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(packages, prefix, show_progress=sys.stderr.isatty())
    if from_pip:
        pip = [sys.executable, "-m", "pip", "--python", str(prefix / "bin/python"), "--disable-pip-version-check"]
        subprocess.run([*pip, "install", "--quiet", "--root-user-action=ignore", *from_pip], check=True)


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2]).absolute()))
    os._exit(0)  # rattler's threads outlive the install, and can crash an interpreter that is shutting down
