"""Runs the isobit program as a user would."""

import os
import re
import subprocess
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
BINARY = Path(os.environ.get("ISOBIT_BINARY", ROOT / "build/bin/isobit")).absolute()
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TIMEOUT = 600  # seconds; only there to end a hang


def command(*arguments):
    return [BINARY, *map(str, arguments)]


def environment(changes):
    """The current environment with `changes`, in which None removes a variable."""
    return {name: str(value) for name, value in (os.environ | (changes or {})).items() if value is not None}


def run(*arguments, env=None, stdin="", timeout=TIMEOUT):
    """Runs the program to its end, and returns the CompletedProcess with its output as text."""
    return subprocess.run(
        command(*arguments), env=environment(env), input=stdin, capture_output=True, text=True, timeout=timeout
    )


class StartError(Exception):
    """The server ended before it listened. The message is all that it printed."""


class Address(str):
    """http://HOST:PORT, and the process behind it."""

    pid: int


@contextmanager
def serve(model, *flags, env=None, log=None):
    """Runs `isobit serve` on a free port and yields its Address. What it prints is appended to the list `log`."""
    log = [] if log is None else log
    address = Future()
    process = subprocess.Popen(
        command("serve", model, "--port", 0, *flags),
        env=environment(env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )

    def read_output():
        for line in process.stdout:
            log.append(line)
            # Nothing follows the port, which tells this line from an error that names a URL.
            if not address.done() and (found := re.search(r"(http://[^\s/]+:\d+)/?(\s|$)", line)):
                address.set_result(found[1])
        if not address.done():
            address.set_exception(StartError(f"exit status {process.wait()}\n{''.join(log)}"))

    reader = threading.Thread(target=read_output)
    reader.start()
    try:
        listening = Address(address.result(TIMEOUT))
        listening.pid = process.pid
        yield listening
        assert process.poll() is None, f"the server ended by itself, with status {process.returncode}"
    except BaseException as error:
        if not isinstance(error, StartError):
            print("The server printed:\n", *log, sep="")
        raise
    finally:
        process.kill()
        process.wait()
        reader.join()
        process.stdout.close()
