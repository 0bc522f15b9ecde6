"""Has the program load a model and run the shortest of benchmarks."""

from program import run

BRIEFLY = ["--device", "cpu", "--prefill", 2, "--repeats", 1, "--max-model-len", 64, "--max-num-seqs", 1]


def load(model, *flags, env=None):
    """Returns what the program printed on stderr."""
    result = run("bench", model, *BRIEFLY, *flags, env=env)
    assert result.returncode == 0, result.stderr
    return result.stderr


def refusal(model, *flags, env=None):
    """Returns the one line of error that the program ends with."""
    result = run("bench", model, *BRIEFLY, *flags, env=env)
    assert result.returncode == 1, result.stderr
    *before, last = result.stderr.splitlines()
    assert "error" in last
    assert not any(line.startswith("error") for line in before)
    return last
